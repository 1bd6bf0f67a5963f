"""Rows of results, and statistics that stand up to a noisy machine."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median, quantiles
from typing import TypeVar

__all__ = ["Row", "interleave", "lower_quartile", "median"]

T = TypeVar("T")


@dataclass
class Row:
    """One measure. A target is a bound on kymo's figure, worked out from the peers' if need be."""

    measure: str
    kymo: float
    unit: str
    peers: Mapping[str, float] = field(default_factory=dict)
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool:
        return ((self.at_most is None or self.kymo <= self.at_most)
                and (self.at_least is None or self.kymo >= self.at_least))

    def cells(self) -> tuple[str, ...]:
        peers = ", ".join(f"{name} {self._text(figure)}" for name, figure in self.peers.items())
        bounds = ((">=", self.at_least), ("<=", self.at_most))
        target = " ".join(f"{sign} {self._text(at)}" for sign, at in bounds if at is not None)
        verdict = target and ("met" if self.met else "MISSED")
        return self.measure, self._text(self.kymo), peers, target, verdict

    def _text(self, figure: float) -> str:
        digits = f"{figure:,.0f}" if abs(figure) >= 100 else f"{figure:.3g}"
        return f"{digits} {self.unit}".rstrip()


def interleave(rounds: int, cases: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
    """Runs each case once a round, in rotating order, so that drift favours none of them."""
    names = list(cases)
    samples: dict[str, list[T]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(cases[name]())
    return samples


def lower_quartile(samples: Iterable[float]) -> float:
    """Steadier than the median where noise only ever adds time."""
    return quantiles(samples, n=4, method="inclusive")[0]
