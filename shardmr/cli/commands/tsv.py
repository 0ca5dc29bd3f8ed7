import csv
import io
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import chain, islice
from typing import Any

import click

from shardmr.cli import streams
from shardmr.cli.options import option
from shardmr.common.errors import FieldError, printable
from shardmr.formats import codecs, printed
from shardmr.formats.names import is_meta, raw
from shardmr.monitor.progress import counted


@click.command("tsv")
@streams.inputs
@option("-f --fields", 'Such as "cls txt;json". [default: the first sample\'s text fields]', metavar="NAMES")
@streams.count
@option("--nokey", "Leave the key out.", is_flag=True)
@option("--noheader", "Leave the header row out.", is_flag=True)
@option("--csv as_csv", "Write CSV. A cell that a spreadsheet would run gets a ' in front.", is_flag=True)
@streams.to_file
def command(fields: str | None, count: int | None, nokey: bool, noheader: bool, as_csv: bool, **given: Any) -> None:
    """Print fields as a table, a row a sample. Tabs, newlines and backslashes are escaped with a backslash.

    $ shardmr tsv -f 'cls txt' small.tar
    """
    source = streams.read(given)
    samples = iter(streams.limited(source, count))
    first = list(islice(samples, 1))
    texts = [name for sample in first for name in sample if not is_meta(name) and _is_text(name, sample[name])]
    names = fields.split() if fields else texts
    columns, line = ["__key__"] * (not nokey) + names, _csv_line if as_csv else _tsv_line
    missing: Counter[str] = Counter()
    rows = 0
    with streams.printing(given, source) as write:
        write = _escaping(write) if given["out"] == "-" and sys.stdout.isatty() else write
        write(b"" if noheader else line(list(map(raw, columns))))
        for sample in chain(first, samples):
            cells = [_cell(sample, name) for name in columns]
            missing.update(name for name, cell in zip(columns, cells, strict=True) if cell is None)
            write(line([b"" if cell is None else cell for cell in cells]))
            rows += 1
        for name, lacking in missing.items():
            if lacking == rows:
                have = ", ".join(field for field in sample if not is_meta(field))
                raise FieldError(
                    f'No sample has "{name}". The last, "{sample["__key__"]}" of {sample["__url__"]}, has {have}.'
                )
            click.echo(f'Warning: the cell is empty for {counted(lacking, "sample")} without "{name}".', err=True)


def _escaping(write: Callable[[bytes], object]) -> Callable[[bytes], object]:
    """CSV has no escapes, but a terminal would obey the control characters in a cell."""
    return lambda line: write(printable(line.decode().replace("\r\n", "\n"), keep="\n\t").encode())


def _csv_line(cells: list[bytes]) -> bytes:
    csv.writer(line := io.StringIO()).writerow(map(printed.to_csv, cells))
    return line.getvalue().encode()


def _tsv_line(cells: list[bytes]) -> bytes:
    return b"\t".join(map(printed.to_tsv, cells)) + b"\n"


def _is_text(name: str, value: Any) -> bool:
    """A value that is no bytes is a table's cell."""
    return (codecs.is_plain(name) or not isinstance(value, bytes)) and codecs.extension(name) not in (
        "mp",
        "msg",
        "msgpack",
    )


def _cell(sample: Mapping[str, Any], names: str) -> bytes | None:
    name = next((name for name in names.lower().split(";") if name in sample), None)
    if name is None:
        return None
    value = raw(sample[name]) if is_meta(name) else codecs.printed_form(name, sample[name], sample["__key__"])
    return codecs.gunzip(name, value) if name.endswith(".gz") else value
