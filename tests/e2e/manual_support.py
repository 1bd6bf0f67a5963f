"""The manual's pages, and the examples in them."""

import re
import textwrap
from typing import NamedTuple

from harness import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)


class Example(NamedTuple):
    page: str
    name: str
    text: str

    @property
    def commands(self):
        """Its lines as a shell reads them, without comments."""
        lines = self.text.replace("\\\n", "").splitlines()
        return [command for line in lines if (command := re.sub(r"(^| +)# .*", "", line))]


def examples(language, page=None):
    return [Example(path.stem, f"{path.stem}-{number}", textwrap.dedent(text))
            for path in PAGES if page in (None, path.stem)
            for number, (marked, text) in enumerate(FENCE.findall(path.read_text()), 1)
            if marked == language]
