"""The formats of tables, and the choice of one for a file."""

from shardmr.common.errors import TableError, UsageError
from shardmr.sources.table_formats.csv_rows import Delimited
from shardmr.sources.table_formats.json_rows import JsonArray, JsonLines
from shardmr.sources.table_formats.parquet_rows import Parquet
from shardmr.sources.table_formats.table_file import Dialect, Reader, TableFile

FORMATS: tuple[type[Reader], ...] = (Parquet, JsonArray, JsonLines, Delimited)
"""They are asked in this order. The last takes any text."""
SUFFIXES = tuple(dict.fromkeys(suffix for kind in FORMATS[::-1] for suffix in kind.suffixes))
_OPTIONS = ("names", "quoting", "delimiter", "header_line", "encoding")


def reader_for(file: TableFile, dialect: Dialect) -> Reader:
    if file.start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise TableError(f"{file.label} is a spreadsheet or a zip archive. Save it as CSV.")
    parts = (f".{part}" for part in file.stored.location.name.lower().split(".")[:0:-1])
    suffix = next((part for part in parts if part in SUFFIXES), "")
    kind = next(kind for kind in FORMATS if kind.reads(file, suffix))
    for option in _OPTIONS:
        if option not in kind.options and getattr(dialect, option) is not None:
            raise UsageError(f"{option}= is for CSV and TSV, and {file.label} is {kind.name}. Leave it out.")
    return kind.open(file, dialect, suffix)
