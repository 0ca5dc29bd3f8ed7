"""The rows of JSON Lines, and of a JSON array."""

import json
from collections.abc import Generator, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from shardmr.common.errors import TableError
from shardmr.sources.table_formats.table_file import BLANK, Reader, Row, Span, TableFile, column_name, repeated

_parse = json.JSONDecoder().decode


class JsonLines(Reader):
    name, suffixes, options = "JSON", (".jsonl", ".ndjson", ".json"), ("encoding",)

    @classmethod
    def reads(cls, file: TableFile, suffix: str) -> bool:
        looks_like_json = file.first_text().replace(" ", "").startswith(('{"', "[{", "[\n", "[\r"))
        return suffix in cls.suffixes or (looks_like_json and not suffix)

    def rows(self, file: TableFile, span: Span) -> Generator[Row, None, None]:
        file.will_reread = False
        for number, line in _filled(file, span):
            if not line.isascii() and (problem := file.not_text(line, number)):
                yield Row(number, None, problem, line)
                continue
            try:
                value = _parse(line)
            except (ValueError, RecursionError) as error:
                yield Row(number, None, f"{_not_json(error)} JSON Lines has one whole object a line.", line)
            else:
                yield _row(number, value, line)

    def starts(self, file: TableFile) -> Iterator[int]:
        return (number for number, _ in _filled(file, Span()))


class JsonArray(Reader):
    """It has to be parsed whole."""

    name, suffixes, options = JsonLines.name, JsonLines.suffixes, JsonLines.options
    unit = "item"

    @classmethod
    def reads(cls, file: TableFile, suffix: str) -> bool:
        return JsonLines.reads(file, suffix) and file.first_text().startswith("[")

    def rows(self, file: TableFile, span: Span) -> Generator[Row, None, None]:
        file.will_reread = False
        with file.lines(Span()) as lines:
            text = "".join(lines).strip("\ufeff\x1a")
        if problem := file.not_text(text, 1):
            raise TableError(f"{file.label}: {problem}")
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise TableError(
                f"{file.label}, line {getattr(error, 'lineno', 1):,}: {_not_json(error)} A table is one array of "
                "objects, or has one whole object a line."
            ) from None
        for number, value in islice(enumerate(values, 1), span.first, None):
            row = _row(number, value, "")
            yield row._replace(raw=json.dumps(value)) if row.problem else row


def _filled(file: TableFile, span: Span) -> Iterator[tuple[int, str]]:
    with file.lines(span) as lines:
        for number, line in enumerate(lines, span.line):
            if line := line.lstrip(BLANK):
                yield number, line


def _not_json(error: Exception) -> str:
    why = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return f"this is not JSON ({why})."


def _row(number: int, value: Any, line: str) -> Row:
    if not isinstance(value, dict):
        return Row(number, None, f"a row must be an object with named values, not {value!r:.60}.", line)
    names, problem = _names(tuple(value))
    cells = dict(zip(names, value.values(), strict=True)) if names else value
    return tuple.__new__(Row, (number, cells, problem, line))  # twice as quick as a call


@lru_cache(maxsize=256)
def _names(keys: tuple[str, ...]) -> tuple[list[str], str]:
    """No names, if they stay as they are."""
    names = list(map(column_name, keys))
    return names if names != list(keys) else [], repeated(names)
