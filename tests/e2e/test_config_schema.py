"""kymo's TraceConfig against the schema by which Perfetto's client parses text."""

import itertools
import re
from pathlib import Path

from harness import ROOT, need_program, peer, run
from perfetto_mock import fields


def embedded_files(binary):
    """The client holds FileDescriptorSets, whose entries each open with their file's name."""
    entry = re.compile(rb"\n([\x80-\xff]*[\0-\x7f])(?=\n.protos/perfetto/\S+?\.proto\x12)", re.S)
    for found in entry.finditer(binary):
        size = sum((byte & 127) << 7 * place for place, byte in enumerate(found[1]))
        yield binary[found.end():found.end() + size]


def members(descriptor, number):
    return [value for field, value in fields(descriptor) if field == number]


def types_in(scope, messages, enums):
    """Each type's name, and by name the number, label, kind and type of its fields or values."""
    for enum in enums:
        yield scope + b"." + members(enum, 1)[0], {
            value[1]: (value.get(2), None) for value in map(dict, map(fields, members(enum, 2)))}
    for message in messages:
        name = scope + b"." + members(message, 1)[0]
        yield name, {field[1]: (field[3], field[4], field[5], field.get(6))
                     for field in map(dict, map(fields, members(message, 2)))}
        yield from types_in(name, members(message, 3), members(message, 4))


def schema(files):
    return dict(itertools.chain.from_iterable(
        types_in(b"." + members(file, 2)[0], members(file, 4), members(file, 5)) for file in files))


def test_every_field_and_value_that_the_stock_client_knows():
    theirs = schema(embedded_files((peer("perfetto") / "../root/usr/bin/perfetto").read_bytes()))
    run(need_program("protoc"), "-I", ROOT / "src/serve", "--include_imports", "-o", "ours",
        "config.proto")
    ours = schema(members(Path("ours").read_bytes(), 1))

    pairs = [(b".perfetto.protos.TraceConfig", b".kymo.tc.TraceConfig")]
    for their_type, our_type in pairs:
        for name, (*form, inner) in theirs[their_type].items():
            *our_form, our_inner = ours[our_type].get(name, [None])
            assert our_form == form, (their_type, name)
            if inner and our_inner != b".kymo.tc.Opaque" and (inner, our_inner) not in pairs:
                pairs.append((inner, our_inner))
    assert len(pairs) > 50
