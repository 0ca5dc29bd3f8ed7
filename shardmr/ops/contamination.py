"""The ops behind `decontaminate` and `contaminated`."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any

from shardmr.common.errors import FieldError, MissingValueError, UsageError
from shardmr.formats.names import is_meta
from shardmr.ops.base import Op, OpKind
from shardmr.ops.columns import value_at
from shardmr.ops.fingerprint import digest
from shardmr.storage.commits import FILTERED_BY

_MOST_CHARACTERS = 10**8


def texts_in(value: Any) -> Iterator[str]:
    """Also those within lists and dicts, such as the turns of a chat. Their roles would break a run, and are left out."""
    if isinstance(value, bytes):
        yield value.decode("utf-8-sig")
    elif isinstance(value, Mapping):
        yield from (text for name in value if name not in ("role", "from") for text in texts_in(value[name]))
    elif isinstance(value, list | tuple):
        yield from (text for own in value for text in texts_in(own))
    elif isinstance(value, str | int | float):
        yield str(value)
    elif value is not None:
        raise FieldError(f"It is a {type(value).__name__}, and not text. Name a field such as txt or json.text.")


def text_of(sample: Any, fields: Sequence[str]) -> str:
    try:
        return sample if isinstance(sample, str) else " ".join(texts_in([value_at(sample, name) for name in fields]))
    except UnicodeError:
        raise FieldError(
            f"Its {' or '.join(fields)} is not UTF-8 text. Name another field, or decode it first."
        ) from None


def _has_plain_words(text: str, count: int) -> bool:
    """A quick way to know that it has at least so many."""
    return text.isascii() and sum(map(str.isalnum, text.split())) >= count


class TestItems:
    """Their names and texts. Each process that needs the index makes it."""

    __test__ = False

    def __init__(self, items: Iterable[tuple[Any, Any]], fields: Sequence[str], size: int) -> None:
        from shardmr.ops.word_runs import FEWEST_WORDS, runs_of

        self.names, self._texts, self._size, too_short, total = list[str](), list[str](), size, list[str](), 0
        self._shown = list[str]()
        for name, item in items:
            name = str(item.get("__key__", name) if isinstance(item, Mapping) else name)
            try:
                text = text_of(item, fields)
                alone = [text_of(item, [own]) for own in fields] if fields[1:] and not isinstance(item, str) else []
            except (FieldError, MissingValueError) as error:
                has = ", ".join(own for own in map(str, item) if not is_meta(own)) if isinstance(item, Mapping) else ""
                advice = f" Name its text with other_field=, such as one or more of: {has}." * bool(has)
                raise UsageError(
                    f'The test item "{name}" gives no text. {str(error).partition(". ")[0].rstrip(".")}.{advice}'
                ) from None
            if (total := total + len(text)) > _MOST_CHARACTERS:
                raise UsageError(
                    "The test items have over 100 million characters. For two large sets, use distinct_near(against=)."
                )
            # A field that is shorter than a run may be quoted without the others.
            for own in (text, *(own for own in alone if not _has_plain_words(own, size))):
                if _has_plain_words(own, size) or len(runs_of(own, size)[1]):
                    self.names.append(name)
                    self._texts.append(own)
                    self._shown.append(text)
                elif own is text:
                    too_short.append(name)
        fewest = min(size, FEWEST_WORDS)
        if not self._texts:
            why = (
                f"none of the {len(too_short):,} test items has {fewest} words. Lower ngram"
                if too_short
                else "there is no test item. Check its source"
            )
            raise UsageError(f"decontaminate would drop nothing, since {why}.")
        if too_short:
            logging.getLogger("shardmr").warning(
                '%s test items, such as "%s", have fewer than %d words, and are not looked for. Lower ngram, or add their answers.',
                f"{len(too_short):,}", too_short[0], fewest,
            )  # fmt: skip
        self.version = digest((self.names, self._texts))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "index"}

    @functools.cached_property
    def index(self) -> Any:
        from shardmr.ops.word_runs import RunIndex

        return RunIndex(self._texts, self._size)

    def text(self, number: int) -> str:
        return self._shown[number]


class Decontaminate(Op, id="Decontaminate"):
    fields: tuple[str, ...]
    ngram: int
    version: str
    items: TestItems = field(compare=False, repr=False)

    kind = OpKind.FILTER
    label = "decontaminate(ngram={ngram})"
    tally = f"{FILTERED_BY}decontaminate"

    def function(self) -> Callable[..., Any]:
        match = self.items.index.match
        return lambda sample: match(text_of(sample, self.fields)) is None


class Contaminated(Decontaminate, id="Contaminated"):
    """Keeps just those that the other drops, and says why."""

    kind = OpKind.FLAT
    label = "contaminated(ngram={ngram})"

    def function(self) -> Callable[..., Any]:
        items, match = self.items, self.items.index.match

        def matched(sample: Any) -> list[Any]:
            if (number := match(text_of(sample, self.fields))) is None:
                return []
            fields = sample if isinstance(sample, Mapping) else {"txt": sample}
            return [{**fields, "test_item": items.names[number], "test_item.txt": items.text(number)}]

        return matched
