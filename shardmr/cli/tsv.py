import csv
import re
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import click

from shardmr.cli import streams
from shardmr.errors import FieldError
from shardmr.monitor.progress import counted
from shardmr.shards import codecs
from shardmr.shards.names import is_meta, raw

_ESCAPES = str.maketrans(
    {
        "\\": "\\\\",
        "\t": "\\t",
        "\n": "\\n",
        "\r": "\\r",
        **{chr(n): f"\\x{n:02x}" for n in (*range(9), 11, 12, *range(14, 32))},
    }
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


@click.command("tsv")
@streams.inputs
@click.option(
    "-f", "--fields", metavar="NAMES", help='Such as "cls txt;json". [default: the first sample\'s text fields]'
)
@streams.count
@click.option("--nokey", is_flag=True, help="Leave the key out.")
@click.option("--noheader", is_flag=True, help="Leave the header row out.")
@click.option("--csv", "as_csv", is_flag=True, help="Write CSV. A cell that a spreadsheet would run gets a ' in front.")
def command(fields: str | None, count: int | None, nokey: bool, noheader: bool, as_csv: bool, **given: Any) -> None:
    """Print fields as a table, a row a sample. Tabs, newlines and backslashes are escaped with a backslash.

    \b
    Example:
      shardmr tsv -f 'cls txt' small.tar
    """
    sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
    table = csv.writer(sys.stdout)

    def write(cells: list[bytes]) -> None:
        if as_csv:
            table.writerow(_harmless(cell.decode("utf-8-sig", "backslashreplace")) for cell in cells)
        else:
            escaped = (cell.decode("utf-8-sig", "surrogateescape").translate(_ESCAPES) for cell in cells)
            sys.stdout.write(raw("\t".join(escaped)).decode(errors="backslashreplace") + "\n")

    def header(names: list[str]) -> list[str]:
        names = ["__key__"] * (not nokey) + names
        if not noheader:
            write(list(map(raw, names)))
        return names

    columns = header(fields.split()) if fields else None
    missing: Counter[str] = Counter()
    rows = 0
    for sample in streams.limited(streams.read(given), count):
        columns = columns or header([name for name in sample if not is_meta(name) and _is_text(name)])
        cells = [_cell(sample, names) for names in columns]
        missing.update(names for names, cell in zip(columns, cells, strict=True) if cell is None)
        write([cell or b"" for cell in cells])
        rows += 1
    sys.stdout.flush()
    for names, lacking in missing.items():
        if lacking == rows:
            have = ", ".join(name for name in sample if not is_meta(name))
            raise FieldError(
                f'No sample has the field "{names}". The last, "{sample["__key__"]}" of {sample["__url__"]}, has {have}.'
            )
        click.echo(f'Warning: the cell is empty for {counted(lacking, "sample")} without "{names}".', err=True)


def _is_text(name: str) -> bool:
    return codecs.is_plain(name) and codecs.extension(name) not in ("mp", "msg", "msgpack")


def _cell(sample: Mapping[str, Any], names: str) -> bytes | None:
    name = next((name for name in names.lower().split(";") if name in sample), None)
    if name is None:
        return None
    return (
        raw(sample[name])
        if is_meta(name)
        else codecs.gunzip(name, sample[name])
        if name.endswith(".gz")
        else sample[name]
    )


def _harmless(cell: str) -> str:
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and not _NUMBER.fullmatch(cell) else cell
