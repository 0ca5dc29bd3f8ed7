import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import shardmr
from shardmr.cli import options, streams
from shardmr.cli.options import option
from shardmr.common.errors import FieldError, StorageError, TableError, UsageError
from shardmr.formats import codecs
from shardmr.formats.tar.writer import pack
from shardmr.monitor.progress import counted
from shardmr.sources.named_files import check_is_below
from shardmr.storage.location import Location

_PLAN_BYTES = 16e6
_SHOWN = 10


@click.command("create")
@click.argument("plan", metavar="[PLAN_FILE]", default="-")
@option("-C --dir base", "What the plan's paths are relative to.", metavar="FOLDER", default=".")
@option("--root roots", "A folder that the paths may also lead into.", metavar="FOLDER", multiple=True)
@option("-f --delimiter --delim delimiter", "The delimiter. [default: worked out]", metavar="CHARACTER")
@option(
    "-k --keyformat key",
    "Keys such as '{record:09d}' or '{column}'. [default: __key__, or the row's number]",
    metavar="FORMAT",
)
@options.table
@options.storage_options
@streams.output
def command(plan: str, base: str, roots: tuple[str, ...], key: str | None, **given: Any) -> None:
    """Make a tar from a table whose header names the fields. A column such as @jpg holds paths of files.

    The plan is CSV, TSV, JSON Lines or Parquet. Every path is checked before anything is written. It must lead into
    the folder of -C, that of the plan, or one of --root.

    $ shardmr create plan.tsv -C photos/ -o photos.tar
    """
    reading = options.table_options(given)
    table = shardmr.from_table(plan, **reading, storage_options=given["storage_options"])
    rows = table.cache(max_bytes=_PLAN_BYTES)

    own = [] if Location.of(plan).is_stream else [Location.of(plan).parent.url]
    allowed = [Location.of(base).url, *own, *(Location.of(root).url for root in roots)]

    def planned() -> Iterator[dict[str, Any]]:
        for number, row in enumerate(rows):
            sample = {"__key__": _key(key, number, row) if key else row["__key__"]}
            for name, cell in row.items():
                if name.startswith("@") and name[1:].strip() in row:
                    raise UsageError(f'{row["__url__"]} has both "{name}" and "{name[1:]}". Rename one of them.')
                if name not in ("__key__", "__url__"):
                    sample[name.removeprefix("@").strip()] = _file(base, cell, given) if name.startswith("@") else cell
            yield sample

    _check(planned(), plan, allowed)
    samples = ({name: v.read() if isinstance(v, Location) else v for name, v in sample.items()} for sample in planned())
    streams.write(samples, given, table)


def _key(form: str, number: int, row: dict[str, Any]) -> str:
    try:
        if "{" not in form:
            return form % number
        lowered = re.sub(r"\{\w+", lambda found: found[0].lower(), form)
        return lowered.format(number, **{"record": number, "index": number, **row})
    except (KeyError, IndexError, ValueError, TypeError) as error:
        raise UsageError(
            f"-k {form} makes no key ({error!r}). Use {{record:09d}}, or a column's name in braces."
        ) from None


def _file(base: str, cell: Any, given: dict[str, Any]) -> Location | None:
    """A cell is only ever a file's name, never a command."""
    name = str(cell).strip()
    name = name if "://" in name or os.path.isabs(name) else name and f"{base.rstrip('/')}/{name}"
    is_url = name.partition("://")[0].isalnum() and "://" in name
    return Location.of(name if is_url else Path(name), given["storage_options"]) if name else None


def _check(samples: Iterator[dict[str, Any]], plan: str, allowed: list[str]) -> None:
    problems: list[str] = []
    count, last_key = 0, None
    for sample in samples:
        try:
            for name, value in sample.items():
                if isinstance(value, Location):
                    check_is_below(value, allowed)
                if value is None or (isinstance(value, Location) and value.stat().is_folder):
                    raise FieldError(f'The column "@{name}" names {f"the folder {value}" if value else "no file"}.')
                if isinstance(value, str) and codecs.is_image(name):
                    raise FieldError(f'The column "{name}" holds text. If that is a path, head the column "@{name}".')
            pack({name: b"" if isinstance(value, Location) else value for name, value in sample.items()})
            if sample["__key__"] == last_key:
                raise FieldError("The row before has the same key.")
        except (FieldError, StorageError, TableError) as error:
            count += 1
            problems += [f'sample "{sample["__key__"]}": {error}'] * (count <= _SHOWN)
        last_key = sample["__key__"]
    if count:
        head = f"{counted(count, 'row')} of {Location.of(plan)} cannot be packed, so nothing was written."
        raise UsageError("\n  ".join([f"{head} Mend the plan, or set the base folder with -C.", *problems]))
