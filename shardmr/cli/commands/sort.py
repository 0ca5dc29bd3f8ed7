import math
from collections import deque
from collections.abc import Iterator
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

import click

from shardmr.cli import disk_sort, options, streams
from shardmr.cli.options import option
from shardmr.common.errors import FieldError, SampleError
from shardmr.common.seeds import seed_of
from shardmr.formats import codecs
from shardmr.formats.names import is_meta, raw
from shardmr.ops import keys
from shardmr.ops.failures import Failure


@click.command("sort")
@streams.inputs
@option("-s --sortkey field", "The field to sort by.", "__key__", metavar="FIELD")
@option(
    "-S --sorttype kind",
    "How to read it. [default: a table's column of numbers as numbers, and else as text]",
    type=click.Choice(["text", "int", "float", "shuffle"]),
)
@option("--update", "Of samples that are equal in that field, keep the last.", is_flag=True)
@options.seed
@streams.output
def command(field: str, kind: str | None, update: bool, seed: int, **given: Any) -> None:
    """Sort samples into one tar, on disk in TMPDIR. Files of a sample that lie apart are brought together.

    $ tar -cf - photos | shardmr sort -o photos.tar
    """

    are_numbers = kind is None and keys.may_spell_numbers(field.lower())

    def rank(sample: dict[str, Any]) -> Any:
        nonlocal are_numbers
        try:
            value = sample[name := codecs.find_field(sample, field.lower())]
            are_numbers = are_numbers and type(value) is not bytes and keys.spelled_number(value) is not None
            data = raw(value) if is_meta(name) else codecs.encode(name, value, 100, sample["__key__"])
            return _rank(data, kind or "text", (seed, sample["__key__"] * (not update)))
        except (FieldError, ValueError, OverflowError) as error:
            raise Failure.of(0, sample, f"sort by {field}", error).error("Check -s and -S.") from None

    def number(sample: dict[str, Any]) -> Any:
        return _bounded(keys.spelled_number(sample[codecs.find_field(sample, field.lower())]))

    shards = [part.shard for part in streams.parts_of(streams.read(given)) if part.shard]
    ranked = disk_sort.in_order((sample for shard in shards for sample in shard.regrouped()), rank)
    ranked = chain(list(islice(ranked, 1)), ranked)  # by now every sample has been seen
    if are_numbers:
        ranked = disk_sort.in_order(map(itemgetter(1), ranked), number)
    elif kind is None and keys.may_spell_numbers(field.lower()):
        ranked = _reviewed(ranked, field)
    groups = (_whole(map(itemgetter(1), group), update) for _, group in groupby(ranked, itemgetter(0)))
    streams.write((sample for group in groups for sample in (deque(group, 1) if update else group)), given)


def _reviewed(ranked: Iterator[tuple[Any, Any]], field: str) -> Iterator[tuple[Any, Any]]:
    """Pass the samples on, and fail at the end if their text was numbers with commas."""
    one_of_each: dict[tuple[int, bytes], bytes] = {}  # by length and first character
    for value, sample in ranked:
        if isinstance(value, bytes):
            one_of_each[len(value[:40]), value[:1]] = value[:40]
        yield value, sample
    keys.check_no_commas(one_of_each.values(), f"-s {field}", "Write them with points, or pass -S text.")


def _rank(data: bytes, kind: str, salt: object) -> bytes | int | float:
    if kind in ("text", "shuffle"):
        return bytes(data) if kind == "text" else seed_of(salt, data) >> 1
    return _bounded((int if kind == "int" else float)(data.decode("utf-8-sig")))


def _bounded(number: Any) -> int | float:
    if math.isnan(number):
        raise ValueError("NaN has no place in an order")
    return number if isinstance(number, int) and abs(number) < 2**63 else float(number)


def _whole(samples: Iterator[dict[str, Any]], update: bool) -> Iterator[dict[str, Any]]:
    """Neighbours with one key are parts of a sample from different inputs, unless they share a field."""
    for key, group in groupby(samples, itemgetter("__key__")):
        whole, *others = group
        for sample in others:
            is_rest = whole.keys() & sample.keys() <= {"__key__", "__url__"}
            if not (is_rest or update):
                raise SampleError(
                    f'Two samples have the key "{key}", in {whole["__url__"]} and {sample["__url__"]}, and sorted they '
                    "would read as one. To keep the last, pass --update."
                )
            whole = {**whole, **sample} if is_rest else sample
        yield whole
