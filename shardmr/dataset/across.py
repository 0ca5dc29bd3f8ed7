"""The methods of `Dataset` that move samples between shards, or hold them against another dataset."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from shardmr.common.arguments import Fields, checked_count, checked_fields
from shardmr.common.errors import UsageError
from shardmr.dataset.base import DatasetBase
from shardmr.ops import exchange_ops
from shardmr.ops.base import Op
from shardmr.ops.contamination import Contaminated, Decontaminate, TestItems
from shardmr.ops.dataset_ops import Across
from shardmr.ops.exchange_ops import Rekey
from shardmr.ops.keys import ByFileName, Key, checked_key
from shardmr.ops.near.op import DistinctNear
from shardmr.plan import subsets
from shardmr.run.views.near import clusters_of
from shardmr.sources import frames, tables
from shardmr.sources.files import Files
from shardmr.sources.shards import Shards
from shardmr.storage.catalog import Catalog, locate

if TYPE_CHECKING:
    from typing_extensions import Self


class AcrossMethods(DatasetBase):
    """Each takes `rekey`: True gives every sample a new key, and a function makes one from the sample."""

    def reshard(self, samples: int | None = None, size: float | None = None, *, rekey: Rekey = False) -> Self:
        """The same samples in the same order, in even shards of at most `samples` samples and `size` bytes on disk."""
        if samples is None and size is None:
            raise UsageError("reshard needs samples=, size= or both.")
        if size is not None and not (isinstance(size, int | float) and size >= 1):
            raise UsageError(f"size={size!r} must be a number of bytes, such as 1e9.")
        most = None if samples is None else checked_count("samples", samples)
        return self._across(exchange_ops.Reshard(most, None if size is None else int(size)), rekey)

    def shuffle_all(self, seed: int = 0, *, rekey: Rekey = False) -> Self:
        """A uniform shuffle of the whole dataset, into as many shards. The same seed gives the same bytes."""
        return self._across(exchange_ops.ShuffleAll(seed), rekey)

    def sort(self, key: Key = "__key__", *, reverse: bool = False, rekey: Rekey = False) -> Self:
        """Sort by a field, decoded by its extension, or by a function of the sample. Ties keep their order."""
        return self._across(exchange_ops.Sort(checked_key(key), reverse), rekey)

    def distinct(self, key: Key = "__key__", *, rekey: Rekey = False, ordered: bool = True) -> Self:
        """Keep the first sample for each content of a field, or each result of a function.

        With `ordered=False` the order is arbitrary but repeats, and samples move once in place of twice.
        """
        return self._across(exchange_ops.Distinct(checked_key(key)), rekey, ordered)

    def distinct_near(
        self,
        key: Key = "txt",
        threshold: float | None = None,
        *,
        keep: Key | None = None,
        against: Any = None,
        rekey: Rekey = False,
    ) -> Self:
        """Drop each sample that is near to an earlier one that stays. The order stays too.

        `key` is a field, a column or a function that gives text, an image or a vector. `threshold` is the least
        similarity of duplicates: by default 0.7 of their runs of words for text, and a cosine of 0.95 for the others.
        Samples that are near to any of the dataset `against` are dropped as well. With `keep`, a field, a column or a
        function that gives a number, each cluster keeps the sample with the greatest in place of its first.

            dataset.distinct_near("jpg", keep="json.score", against=shardmr.read("eval/"))
        """
        other = None if against is None else self._other(against)._pipeline()
        return self._then(Across(DistinctNear(key, threshold, keep), other, rekey))

    def near_clusters(
        self, key: Key = "txt", threshold: float | None = None, *, keep: Key | None = None, against: Any = None
    ) -> list[list[str]]:
        """The keys of each cluster that `distinct_near` finds. The first is the one that it keeps, or one of `against`."""
        other = None if against is None else self._other(against)._pipeline()
        return clusters_of(subsets.with_near(self._pipeline(), DistinctNear(key, threshold, keep), other)[0])

    def decontaminate(
        self, evals: Any, field: Fields = "txt", ngram: int = 13, *, other_field: Fields | None = None
    ) -> Self:
        """Drop each sample that shares a run of `ngram` words with a test item, whatever their case and punctuation.

        `evals` is a dataset, shards, a table, or a list or dict of texts, and is read now. `other_field` names its text, if
        that is not `field`. Several fields count as one text. `contaminated` says what was dropped, and why.

            docs.decontaminate(["What is the capital of the country that lies between Spain and Belgium?"])
        """
        return self._then(self._against_tests(Decontaminate, evals, field, ngram, other_field))

    def contaminated(
        self, evals: Any, field: Fields = "txt", ngram: int = 13, *, other_field: Fields | None = None
    ) -> Self:
        """The samples that `decontaminate` drops, each with the key of its `test_item`, and that text as `test_item.txt`."""
        return self._then(self._against_tests(Contaminated, evals, field, ngram, other_field))

    def _against_tests(
        self, kind: type[Decontaminate], evals: Any, field: Fields, ngram: int, other_field: Fields | None
    ) -> Op:
        fields, size = checked_fields([field]), checked_count("ngram", ngram)
        if isinstance(evals, Mapping) and all(isinstance(text, str) for text in evals.values()):
            named: Any = evals.items()
        elif isinstance(evals, str | os.PathLike) and os.fspath(evals).lower().endswith(".txt"):
            raise UsageError(f"{evals} is no table. If it has a test item on each line, pass a list of its lines.")
        elif isinstance(evals, str | os.PathLike) or frames.is_frame(evals):
            named = enumerate(self._other(evals))
        elif isinstance(evals, Iterable):
            named = enumerate(evals)
        else:
            raise UsageError(f"The test items must be a dataset, a path or a list of texts, and are {evals!r:.60}.")
        items = TestItems(named, fields if other_field is None else checked_fields([other_field]), size)
        return kind(fields, size, items.version, items)

    def group_by(self, key: Key, fn: Callable[..., Any], *, rekey: Rekey = False, ordered: bool = True) -> Self:
        """Replace each group of samples with `fn(key, samples)`: a sample, a list or generator of them, or None.

        A function of one argument gets the samples alone. They are a list, or a sequence on disk if they are large.
        Groups come in the order of their first samples, unless `ordered=False`.
        """
        if not callable(fn):
            raise UsageError(f"group_by needs a function of a key and its samples, and got {fn!r}.")
        return self._across(exchange_ops.GroupBy(checked_key(key), fn), rekey, ordered)

    def join(
        self,
        other: Any,
        how: Literal["inner", "left", "anti"] = "inner",
        *,
        replace: bool = False,
        key: Key = "__key__",
        other_key: Key | None = None,
        rekey: Rekey = False,
        ordered: bool = True,
    ) -> Self:
        """Add the fields of the sample or row in `other` that has the same key: a dataset, shards, a table or a DataFrame.

        "inner" drops samples without a match, "left" keeps them, and "anti" keeps only them. The report counts both
        sides' unmatched. Shards with the same keys in the same order are joined pair by pair, without an exchange.

        With `replace=True` the other side's fields win, and it may have each key only once. A loader, a stream or a loop
        then looks each sample's partner up, and copies no sample.

            shardmr.read("images/").join("captions.csv", how="left").write("captioned/")
        """
        if how not in ("inner", "left", "anti"):
            raise UsageError(f'how={how!r} must be "inner", "left" or "anti".')
        if replace and how == "anti":
            raise UsageError('how="anti" adds no fields, so there is nothing to replace. Leave replace out.')
        other = self._other(other)
        if (key, other_key) == ("__key__", "file_name") and isinstance(self._source, Files | Shards):
            key, other_key = ByFileName(key), ByFileName(other_key)  # "a.jpg" names the sample "a"
        order = exchange_ops.Join(how, checked_key(key), checked_key(other_key or key), bool(replace))
        return self._then(Across(order, other._pipeline(), rekey, ordered))

    def _other(self, other: Any) -> DatasetBase:
        if isinstance(other, DatasetBase):
            return other
        if frames.is_frame(other):
            return type(self)(frames.Frame.of(other, tables.Dialect()))
        return type(self)(tables.stored_source(Catalog(tuple(locate(other, self._source.home().lent_options)))))

    def _across(self, order: exchange_ops.ExchangeOp, rekey: Rekey, ordered: bool = True) -> Self:
        return self._then(Across(order, None, rekey, ordered))
