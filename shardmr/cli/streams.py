"""What the stream commands share: samples from stdin or files, and a tar to stdout or a file."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import click

import shardmr
from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.common.errors import UsageError
from shardmr.monitor.progress import StatusLine, counted
from shardmr.sources.base import Chosen, Part
from shardmr.sources.tables import check_not_a_table
from shardmr.storage.location import Location
from shardmr.storage.origins import assigned
from shardmr.storage.patterns import expand
from shardmr.storage.writers import StreamWriter

inputs = options.together(
    click.argument("sources", metavar="[SHARDS]...", nargs=-1), options.read_options, options.storage_options
)
listed = option("-T --filelist", "Also read the shards named in this file, one a line.", metavar="FILE")
count = option("-c --count", "Stop after this many samples.", type=click.IntRange(0))
to_file = option("-o --output out", "A file or a URL. [default: stdout]", metavar="FILE", default="-")
output = options.together(to_file, options.quiet)


def read(given: dict[str, Any]) -> shardmr.Dataset:
    """The `inputs`, by default stdin. They are listed now, so that a wrong name is found before anything is written."""
    names, settings = list(given["sources"]), given["storage_options"]
    if given.get("filelist"):
        names += _names_in(given["filelist"], settings)
        settings = assigned(settings, [*given["sources"], given["filelist"]], names)
    source = options.read({**given, "sources": names or ["-"], "storage_options": settings})._source
    return shardmr.Dataset(Chosen.of(source, source.parts()))


def parts_of(dataset: shardmr.Dataset) -> Sequence[Part]:
    return dataset._source.parts()


def limited(dataset: shardmr.Dataset, most: int | None) -> shardmr.Dataset:
    return dataset if most is None else dataset.take(most)


def check_apart(dataset: shardmr.Dataset, is_output: Any) -> None:
    for part in parts_of(dataset):
        for location in part.locations():
            if not location.is_stream and is_output(
                os.path.realpath(location.url) if location.is_local else location.url
            ):
                raise UsageError(f"The output would overwrite the input {location}. Write elsewhere.")


def write(samples: Iterable[Any], given: dict[str, Any], source: shardmr.Dataset | None = None) -> None:
    """Write one tar. After an error a file does not appear, and a stream ends in a way that no reader takes for whole."""
    out = Location.of(given["out"])
    if given["out"].endswith("/") or os.path.isdir(given["out"]):
        raise UsageError(f"-o {given['out']} is a folder, and this command writes one tar. Name a file, or use split.")
    check_not_a_table(out)
    if source is not None:
        check_apart(source, (os.path.realpath(out.url) if out.is_local else out.url).__eq__)
    with StreamWriter(given["out"], storage_options=given["storage_options"]) as writer:
        write_all(samples, writer, given["quiet"])


@contextmanager
def printing(given: dict[str, Any], source: shardmr.Dataset) -> Iterator[Callable[[bytes], object]]:
    """A way to write bytes to stdout, or to the file -o, which appears if all goes well."""
    out = Location.of(given["out"], given["storage_options"])
    if out.url == "-":
        yield sys.stdout.buffer.write
        return
    check_apart(source, (os.path.realpath(out.url) if out.is_local else out.url).__eq__)
    with out.create(durable=False) as file:
        yield file.write
        file.publish()


def write_all(samples: Iterable[Any], writer: Any, quiet: bool) -> None:
    """Write the samples, and show their count if that takes a while."""
    line, started, number, is_drawn = StatusLine(not quiet), time.monotonic(), 0, False

    def text() -> str:
        return f"{counted(number, 'sample')}, {number / (time.monotonic() - started):,.0f} a second"

    with closing(sample for sample in samples) as each:
        try:
            for number, sample in enumerate(each, 1):  # noqa: B007
                writer.write(sample)
                if line.is_due():
                    line.draw(text())
                    is_drawn = True
        finally:
            if is_drawn:
                line.draw(text(), last=True)


def _names_in(name: str, storage_options: Any) -> list[str]:
    data = sys.stdin.buffer.read() if name == "-" else Location.of(name, storage_options).read()
    encoding = json.detect_encoding(data)
    lines = data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace").splitlines()
    names = [line.strip() for line in lines if line.strip()]
    if not names:
        raise UsageError(f"{name} names no shards. Put one on each line.")
    if any(piece.startswith("pipe:") for line in names for each in expand(line) for piece in each.split("::")):
        raise UsageError(f"{name} holds a pipe: command, and those never run from a file. Give it as an argument.")
    return names
