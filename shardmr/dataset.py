"""The `Dataset`: a source and a tuple of ops, and the ways to run them."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal

from shardmr.arguments import Fields, FieldsOrSlots, checked_count, checked_fields
from shardmr.columns.near import clusters_of
from shardmr.columns.steps import Where
from shardmr.columns.tables import TableColumns
from shardmr.curation.near import DistinctNear
from shardmr.engine.tasks.options import JobOptions, Options, lists_job_options, planning_with
from shardmr.errors import UsageError
from shardmr.formats.codecs.registry import check_decoder
from shardmr.formats.kinds import Kind
from shardmr.loader import rank_discovery
from shardmr.loader.torch_dataset import TorchDataset
from shardmr.ops import exchange_ops, reductions
from shardmr.ops.base import AUTOTUNE, Op, Parallel
from shardmr.ops.columns import ColumnSpec, Definition, checked_name
from shardmr.ops.exchange_ops import Rekey
from shardmr.ops.keys import ByFileName, Key, checked_key
from shardmr.ops.media import map_op
from shardmr.ops.per_sample import (
    Decode,
    Filter,
    FlatMap,
    MapBatches,
    MapTuple,
    RandomMap,
    Rename,
    Select,
    Shuffle,
    ToTuple,
)
from shardmr.ops.rewriting import appended
from shardmr.other_apis import METHODS, NoLengthError, explains_keywords
from shardmr.sources import frames, tables
from shardmr.sources.base import Chosen, Pipeline, Source
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.files import Files
from shardmr.sources.shards import Shards
from shardmr.storage.catalog import Catalog, Names, locate
from shardmr.storage.commits import FILTERED_BY
from shardmr.storage.location import Location, PathLike
from shardmr.streaming import near, planning, subsets
from shardmr.streaming.epochs import LoopSamples, epochs_or_windows, executed
from shardmr.streaming.iterate import iterate
from shardmr.streaming.ops import basic, disk_cache
from shardmr.streaming.ops.interleave import Interleave
from shardmr.streaming.ops.memory_cache import KEPT_BYTES, Cache
from shardmr.streaming.ops.windows import Window
from shardmr.streaming.planning import explain
from shardmr.streaming.split import split

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from shardmr.engine.jobs.handle import Job, Report
    from shardmr.loader.loader import Loader
    from shardmr.viewing.description import Description
    from shardmr.viewing.grid import Grid


class Dataset:
    """A lazy, immutable description of samples. Get one from `read` or a `from_` function.

    Methods return new datasets, and nothing runs until you iterate, write or load one. A sample is a dict with
    `__key__`, `__url__` and one entry a field; fields are bytes until they are decoded.
    """

    def __init__(self, _source: Source, _ops: tuple[Op, ...] = ()) -> None:
        if not isinstance(_source, Source):
            raise UsageError("A Dataset comes from shardmr.read, or from a function such as shardmr.from_items.")
        self._source, self._ops = _source, _ops

    def __repr__(self) -> str:
        return ".".join(map(str, [self._source, *self._ops]))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(
                f"A Dataset has no attribute {name!r}. {METHODS.get(name, '')}".strip(), name=name, obj=self
            )

        @property
        def __len__(self) -> Any:
            raise NoLengthError(
                "A Dataset has no len(). count() gives the number of samples. For PyTorch, use dataset.loader(batch_size), "
                "or DataLoader(dataset.to_torch())."
            )

    def __bool__(self) -> bool:
        return True

    def _then(self, op: Op) -> Dataset:
        return Dataset(self._source, appended(self._ops, op))

    # Per sample

    @explains_keywords
    def decode(
        self,
        kind: str = "rgb8",
        only: Fields | None = None,
        allow_pickle: bool = False,
        *,
        codecs: Mapping[str, Callable[[bytes], Any]] | None = None,
    ) -> Dataset:
        """Turn fields that are still bytes into values, by their extensions.

        `kind` names the form of images, also of those that an image op made. `only` names the fields or extensions to
        decode. `codecs` gives your own decoders, by extension; each takes bytes.

            dataset.decode("pil", only="jpg cls flac", codecs={"flac": my_decoder})
        """
        for given in (kind, *filter(callable, (only, allow_pickle))):
            check_decoder(given)
        if not isinstance(codecs := codecs or {}, Mapping) or not all(
            isinstance(n, str) and callable(f) for n, f in codecs.items()
        ):
            raise UsageError('codecs takes a function of bytes for each extension, as in {"flac": my_decoder}.')
        names = None if only is None else tuple(name for names in checked_fields([only]) for name in names.split(";"))
        own = tuple((name.lower().lstrip("."), fn) for name, fn in codecs.items())
        return self._then(Decode(kind, names, allow_pickle, own))

    @explains_keywords
    def map(
        self,
        fn: Callable[..., Any],
        num_parallel_calls: int | None = None,
        *,
        processes: bool = False,
        ordered: bool = True,
        init_kwargs: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Replace each sample with `fn(sample)`. A dict without a `__key__` gets the sample's.

        A class with callable instances is constructed once a process, with `init_kwargs`. In a loop, and in each
        task of a job, `num_parallel_calls` (or `AUTOTUNE`) run at once: on threads, or with `processes` in children.
        With `ordered=False`, a loop gets results as they finish. A loader has `workers` for that.

            dataset.map(lambda sample: {**sample, "txt": sample["txt"].upper()})
        """
        return self._then(map_op(fn, init_kwargs, _parallel(num_parallel_calls, processes, ordered)))

    def random_map(
        self, fn: Callable[..., Any], *, seed: int = 0, init_kwargs: Mapping[str, Any] | None = None
    ) -> Dataset:
        """Replace each sample with `fn(sample, rng)`.

        `rng` is a NumPy generator that depends on the seed, the epoch and the sample, and not on who runs it.
        """
        return self._then(RandomMap(fn, init_kwargs, seed))

    @explains_keywords
    def filter(
        self, fn: Callable[..., Any], *, init_kwargs: Mapping[str, Any] | None = None, name: str | None = None
    ) -> Dataset:
        """Keep the samples for which `fn(sample)` is true. A job counts the others as filtered.

        With a `name`, it also counts them under that, in `report.filtered_by`.
        """
        if name is not None and not (isinstance(name, str) and name):
            raise UsageError(f'name={name!r} must be text, such as "too_short".')
        return self._then(Filter(fn, init_kwargs, name and FILTERED_BY + name))

    def flat_map(self, fn: Callable[..., Any], *, init_kwargs: Mapping[str, Any] | None = None) -> Dataset:
        """Replace each sample with those that `fn(sample)` returns or yields. Keys default to `KEY_0`, `KEY_1`..."""
        return self._then(FlatMap(fn, init_kwargs))

    def map_batches(
        self,
        fn: Callable[..., Any],
        batch_size: int,
        gpus: int = 0,
        *,
        format: Literal["numpy", "torch", "list"] = "numpy",
        init_kwargs: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Call `fn` on batches of `batch_size` samples of one shard. The last of a shard may be smaller.

        A batch is collated as a loader's is, or with `format="list"` is a list of samples. `fn` returns either form.
        With `gpus`, a job runs it on workers that have Dask's `GPU` resource, while others do the ops before it.

            dataset.decode().map_batches(lambda batch: {**batch, "cls": batch["cls"] + 1}, 64)
        """
        if format not in ("numpy", "torch", "list"):
            raise UsageError(f'format={format!r} must be "numpy", "torch" or "list".')
        return self._then(
            MapBatches(fn, init_kwargs, checked_count("batch_size", batch_size), format, checked_count("gpus", gpus, 0))
        )

    def shell(
        self,
        command: str,
        num_parallel_calls: int | None = None,
        *,
        base: str = "sample",
        subdirs: bool = False,
        on_error: Literal["abort", "skip", "ignore"] = "abort",
        timeout: float | None = None,
        ordered: bool = True,
    ) -> Dataset:
        """Run a shell command on each sample, in a folder that holds `sample.__key__` and a `sample.FIELD` a field.

        The `sample.*` files that it leaves are the result, or with `subdirs` those of each subfolder. The exit status 77
        drops the sample. Any other but 0 fails it, unless `on_error` says to drop it with a warning, or to ignore that.

            dataset.shell("tesseract sample.png sample").write("ocr/", timeout=60, max_failures=10)
        """
        if not (isinstance(command, str) and command.strip()) or on_error not in ("abort", "skip", "ignore"):
            raise UsageError('shell takes a command as text, and on_error="abort", "skip" or "ignore".')
        if not base or "/" in base:
            raise UsageError(f"base={base!r} must be a plain name, such as sample.")
        from shardmr.ops.shell import Shell

        parallel = _parallel(num_parallel_calls, False, ordered)
        return self._then(Shell(command, base, subdirs, on_error, Options(timeout=timeout).timeout, parallel))

    def fetch(
        self,
        url: str = "url",
        to: str = "jpg",
        *,
        concurrency: int = 64,
        timeout: float = 10,
        retries: int = 2,
        per_host: int = 64,
        max_bytes: float = 50e6,
        max_redirects: int = 5,
        checksum: str | None = None,
        headers: Mapping[str, str] | None = None,
        honor_opt_outs: bool = True,
        allow_private: bool = False,
    ) -> Dataset:
        """Download each sample's http or https URL into the field `to`. One that cannot be had is a failed sample.

        The samples keep their order and their other fields. It needs the `http` extra.

            shardmr.from_table("urls.parquet").fetch("url", to="jpg").write("raw/", max_failure_rate=0.4)

        Args:
            url: The field with the URL, or a column that `from_table(into=)` has gathered.
            concurrency: Requests at once, in each task.
            timeout: Seconds for one try, from DNS to the last byte.
            retries: Further tries after a timeout, a broken connection, or a status such as 429 or 503.
            per_host: Requests at once to one host, from each process.
            checksum: A field with the file's MD5, SHA-1, SHA-256 or SHA-512 in hex, to verify.
            headers: Sent to every URL. After a redirect to another host, only User-Agent and Accept are.
            honor_opt_outs: Fail a file whose `X-Robots-Tag` has noai, noimageai, noindex or noimageindex.
            allow_private: Also fetch from private, loopback and link-local addresses. Only for a list that you trust.
        """
        from shardmr.curation.fetch import Fetch

        return self._then(Fetch.of(
            url, to, checksum, honor_opt_outs, concurrency, timeout=timeout, retries=retries, per_host=per_host,
            max_bytes=max_bytes, max_redirects=max_redirects, headers=headers or {}, allow_private=bool(allow_private),
        ))  # fmt: skip

    def select(self, *fields: Fields) -> Dataset:
        """Keep only these fields, and the key. A missing one is an error; `;` gives alternatives.

        dataset.select("jpg;png cls")
        """
        return self._then(Select(checked_fields(fields)))

    @explains_keywords
    def rename(self, old_to_new: Mapping[str, str] | None = None, /, **new_from_old: str) -> Dataset:
        """Rename fields, given as `{"old": "new"}` or as `new="old"`; `;` gives alternatives for the old name.

        dataset.rename(jpg="jpg;jpeg")
        """
        return self._then(Rename((*((new, old) for old, new in (old_to_new or {}).items()), *new_from_old.items())))

    @explains_keywords
    def to_tuple(self, *fields: Fields) -> Dataset:
        """Turn each sample into a tuple of these fields; `;` gives alternatives.

        dataset.to_tuple("jpg;png cls")
        """
        return self._then(ToTuple(checked_fields(fields)))

    @explains_keywords
    def map_tuple(self, *fns: Callable[[Any], Any] | None) -> Dataset:
        """Apply one function to each slot of a tuple. `None` leaves its slot alone."""
        if not all(fn is None or callable(fn) for fn in fns):
            raise UsageError("map_tuple takes a function or None for each slot, as separate arguments.")
        return self._then(MapTuple(fns))

    def pack_sequences(
        self,
        field: Fields,
        length: int,
        split: bool = True,
        eos: float | Mapping[str, float] | None = None,
        pad: float | Mapping[str, float] = 0,
    ) -> Dataset:
        """Replace the samples with rows of `length` items of their sequences. `field` may name several of equal length.

        A row's `segments.npy` numbers each item's sample from 1, and has 0 for padding. With `split=False`, samples stay
        whole. `eos` ends each sample; it and `pad` may be dicts by field. A loader draws the rows anew each epoch.

            dataset.pack_sequences("ids.npy", 4096, eos=2).loader(8)
        """
        from shardmr.ops.packing import Pack, ReadSequences

        pack = Pack.of(checked_fields([field]), checked_count("length", length), bool(split), eos, pad)
        return self._then(ReadSequences(pack))._then(pack)

    # Columns and subsets. None copies a sample, and keys are those that the samples are stored with.

    def with_columns(self, table: Any = None, /, **columns: Definition) -> Dataset:
        """Add columns, which are computed once and stored: each a field, a path into a JSON field, or a function.

        `table` gives more, matched on its column `key`: a path, a DataFrame, or a dataset from `from_table`.

            dataset.with_columns(score="json.score", size=lambda sample: len(sample["txt"]))
        """
        if table is None and not columns:
            raise UsageError('with_columns needs a table, or columns such as score="json.score".')
        tables = [] if table is None else [self._table_columns(table)]

        def steps(ops: Sequence[Op]) -> list[Any]:
            return [*tables, *(ColumnSpec.of(checked_name(name), own, ops) for name, own in columns.items())]

        return Dataset(*subsets.with_steps(self._pipeline(), "with_columns", steps))

    def _table_columns(self, table: Any) -> TableColumns:
        if isinstance(table, str | os.PathLike):
            table = Dataset(tables.Tables(tuple(locate(table, self._source.home().options)), tables.Dialect()))
        return (
            subsets.table_columns(table._pipeline(), table.__iter__)
            if isinstance(table, Dataset)
            else TableColumns.of_frame(table)
        )

    def where(self, fn: Callable[[Mapping[str, Any]], Any]) -> Dataset:
        """Keep the samples for which `fn(columns)` is true. It gets one shard's columns, as NumPy arrays.

        dataset.where(lambda columns: columns["score"] > 0.3)
        """
        if not callable(fn):
            raise UsageError(f'where needs a function, such as lambda columns: columns["cls"] < 10, and got {fn!r}.')
        return Dataset(*subsets.with_steps(self._pipeline(), "where", lambda ops: [Where(fn, tuple(ops))]))

    def subset(self, keys: Iterable[str], exclude: bool = False) -> Dataset:
        """Keep the samples with these keys, in their stored order, or with `exclude` all the others."""
        return Dataset(*subsets.with_steps(self._pipeline(), "subset", lambda _: [subsets.key_list(keys, exclude)]))

    def split_by_hash(self, shares: Mapping[str, float], seed: int = 0) -> dict[str, Dataset]:
        """Disjoint subsets with about these shares. A sample's depends on its key alone, so it stays as shards are added.

        parts = dataset.split_by_hash({"train": 0.95, "val": 0.05})
        """
        subset, ops = subsets.as_subset(self._pipeline(), "split_by_hash")
        ranges = subsets.hash_ranges(shares, checked_count("seed", seed, 0), subset)
        return {name: Dataset(subset.then(step), subsets.with_own_caches(ops)) for name, step in ranges.items()}

    def get(self, key: str) -> Any:
        """The sample with this key, after the ops. No other is read, once the keys are stored."""
        return subsets.get(self._pipeline(), key)

    def to_table(self) -> Any:
        """A pyarrow Table of `__key__` and the columns. It needs the `parquet` extra."""
        return subsets.as_subset(self._pipeline(), "to_table")[0].to_table()

    # Across shards. Each is one exchange through scratch storage, and takes `rekey`: True gives every sample a new
    # key, and a function makes one from the sample.

    def reshard(self, samples: int | None = None, size: float | None = None, *, rekey: Rekey = False) -> Dataset:
        """The same samples in the same order, in even shards of at most `samples` samples and `size` bytes on disk."""
        if samples is None and size is None:
            raise UsageError("reshard needs samples=, size= or both.")
        if size is not None and not (isinstance(size, int | float) and size >= 1):
            raise UsageError(f"size={size!r} must be a number of bytes, such as 1e9.")
        most = None if samples is None else checked_count("samples", samples)
        return self._across(exchange_ops.Reshard(most, None if size is None else int(size)), rekey)

    def shuffle_all(self, seed: int = 0, *, rekey: Rekey = False) -> Dataset:
        """A uniform shuffle of the whole dataset, into as many shards. The same seed gives the same bytes."""
        return self._across(exchange_ops.ShuffleAll(seed), rekey)

    def sort(self, key: Key = "__key__", *, reverse: bool = False, rekey: Rekey = False) -> Dataset:
        """Sort by a field, decoded by its extension, or by a function of the sample. Ties keep their order."""
        return self._across(exchange_ops.Sort(checked_key(key), reverse), rekey)

    def distinct(self, key: Key = "__key__", *, rekey: Rekey = False, ordered: bool = True) -> Dataset:
        """Keep the first sample for each content of a field, or each result of a function.

        With `ordered=False` the order is arbitrary but repeats, and samples move once in place of twice.
        """
        return self._across(exchange_ops.Distinct(checked_key(key)), rekey, ordered)

    def distinct_near(
        self, key: Key = "txt", threshold: float | None = None, *, against: Any = None, rekey: Rekey = False
    ) -> Dataset:
        """Keep the first sample of each cluster of near duplicates. Only signatures move, and the order stays.

        `key` is a field, a column or a function that gives text, an image or a vector. `threshold` is the least
        similarity of duplicates: by default 0.7 of their runs of words for text, and a cosine of 0.95 for the others.
        Clusters that reach a sample of the dataset `against` are dropped whole.

            dataset.distinct_near("jpg", against=shardmr.read("eval/"))
        """
        other = None if against is None else self._other(against)._for_tasks("distinct_near")
        return Dataset(
            *near.distinct_near(self._for_tasks("distinct_near"), DistinctNear(key, threshold), other, rekey)
        )

    def near_clusters(
        self, key: Key = "txt", threshold: float | None = None, *, against: Any = None
    ) -> list[list[str]]:
        """The keys of each cluster that `distinct_near` finds. The first is the one that it keeps, or one of `against`."""
        other = None if against is None else self._other(against)._pipeline()
        return clusters_of(subsets.with_near(self._pipeline(), DistinctNear(key, threshold), other)[0])

    def group_by(self, key: Key, fn: Callable[..., Any], *, rekey: Rekey = False, ordered: bool = True) -> Dataset:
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
        key: Key = "__key__",
        other_key: Key | None = None,
        rekey: Rekey = False,
        ordered: bool = True,
    ) -> Dataset:
        """Add the fields of the sample or row in `other` that has the same key: a dataset, shards, a table or a DataFrame.

        "inner" drops samples without a match, "left" keeps them, and "anti" keeps only them. The report counts both
        sides' unmatched. Shards with the same keys in the same order are joined pair by pair, without an exchange.

            shardmr.read("images/").join("captions.csv", how="left").write("captioned/")
        """
        if how not in ("inner", "left", "anti"):
            raise UsageError(f'how={how!r} must be "inner", "left" or "anti".')
        other = self._other(other)
        if (key, other_key) == ("__key__", "file_name") and isinstance(self._source, Files | Shards):
            key, other_key = ByFileName(key), ByFileName(other_key)  # "a.jpg" names the sample "a"
        order = exchange_ops.Join(how, checked_key(key), checked_key(other_key or key))
        return Dataset(Exchanged((self._for_tasks("join"), other._for_tasks("join")), order, rekey, ordered))

    def _other(self, other: Any) -> Dataset:
        if isinstance(other, Dataset):
            return other
        if frames.is_frame(other):
            return Dataset(frames.Frame.of(other, tables.Dialect()))
        return Dataset(tables.stored_source(Catalog(tuple(locate(other, self._source.home().options)))))

    def _across(self, order: exchange_ops.ExchangeOp, rekey: Rekey, ordered: bool = True) -> Dataset:
        return Dataset(Exchanged((self._for_tasks(str(order)),), order, rekey, ordered))

    def _pipeline(self) -> Pipeline:
        return subsets.attaching(Pipeline(self._source, self._ops))

    def _for_tasks(self, terminal: str) -> Pipeline:
        return planning.plan(self._pipeline(), terminal).pipeline

    # Streaming

    def shuffle(self, buffer: int | None = None, seed: int = 0) -> Dataset:
        """Shuffle through a buffer of this many samples, within each epoch or window. A job shuffles each shard.

        The seed and the epoch fix the order. After `window`, no `buffer` means the whole window.
        """
        if buffer is None and not any(isinstance(op, Window) for op in self._ops):
            raise UsageError(
                "shuffle needs a buffer's size, unless it follows window. For all samples, use shuffle_all."
            )
        return self._then(Shuffle(None if buffer is None else checked_count("buffer", buffer), seed))

    def batch(self, n: int, drop_remainder: bool = False, *, format: Literal["numpy", "torch"] = "numpy") -> Dataset:
        """Collate every `n` samples into a batch, as a loader does. A `map` after this gets whole batches.

        Images are NHWC arrays, or with `format="torch"` NCHW tensors.
        """
        if format not in ("numpy", "torch"):
            raise UsageError(f'format={format!r} must be "numpy" or "torch".')
        return self._then(basic.Batch(checked_count("n", n), drop_remainder, format))

    def unbatch(self) -> Dataset:
        """Take batches apart into samples."""
        return self._then(basic.Unbatch())

    def take(self, n: int) -> Dataset:
        """The first `n` samples."""
        return self._then(basic.Take(checked_count("n", n, 0)))

    def skip(self, n: int) -> Dataset:
        """All but the first `n` samples."""
        return self._then(basic.Skip(checked_count("n", n, 0)))

    def interleave(
        self,
        fn: Callable[[Any], Iterable[Any]],
        cycle_length: int = 4,
        num_parallel_calls: int | None = None,
        *,
        block_length: int = 1,
        ordered: bool = True,
    ) -> Dataset:
        """Take `block_length` samples in turn from `cycle_length` of the datasets or iterables that `fn(sample)` gives.

        `num_parallel_calls` (or `AUTOTUNE`) threads open and read them. That changes no order, unless `ordered=False`.

            shardmr.from_items(urls).interleave(shardmr.read, 8, shardmr.AUTOTUNE)
        """
        if not callable(fn):
            raise UsageError(f"interleave needs a function from a sample to a dataset, and got {fn!r}.")
        if cycle_length == AUTOTUNE:
            raise UsageError("cycle_length decides the order, so it cannot be tuned. Tune num_parallel_calls.")
        lengths = checked_count("cycle_length", cycle_length), checked_count("block_length", block_length)
        return self._then(Interleave(fn, *lengths, _parallel(num_parallel_calls, False, ordered)))

    def prefetch(self, n: int = AUTOTUNE) -> Dataset:
        """Run all that comes before on a thread, up to `n` samples or batches ahead of the consumer."""
        return self._then(basic.Prefetch(_tunable("n", n)))

    def cache(
        self,
        path: PathLike | None = None,
        *,
        max_bytes: float = KEPT_BYTES,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Keep the samples of the first whole pass, for later ones. A pass that was left early does not count.

        Without `path`, `max_bytes` stay in memory and the rest in a temporary file. With one, a job first writes them
        there as shards, which later programs and loaders use until the input or the code changes.
        """
        if path is None:
            if not isinstance(max_bytes, int | float) or max_bytes < 0:
                raise UsageError(f"max_bytes={max_bytes!r} must be a number of bytes, such as 4e9.")
            planning.check_ends(self._pipeline(), "cache")
            return self._then(Cache(max_bytes=max_bytes))
        return Dataset(
            disk_cache.Cached(self._for_tasks("cache"), Location.of(path, storage_options)),
            (disk_cache.LoadFromCache(),),
        )

    def repeat(self, n: int | None = None) -> Dataset:
        """`n` epochs, or endlessly many. The ops before this run once and are cached, and those after run every epoch.

        A bare read is read again, unless `fully_executed()` precedes this.
        """
        return Dataset(*planning.repeated(self._pipeline(), None if n is None else checked_count("n", n, 0)))

    def fully_executed(self) -> Dataset:
        """Compute all the samples now, and keep them as `cache()` does."""
        planning.check_ends(self._pipeline(), "fully_executed")
        return Dataset(Chosen(f"{self}.fully_executed()", executed(self._pipeline())))

    def window(
        self, blocks_per_window: int | None = None, bytes_per_window: float | None = None, *, client: Any = None
    ) -> Dataset:
        """Loop in windows of so many shards (10 by default), or of at most so many bytes and at least one shard.

        The per-sample ops around this run as Dask tasks, a few windows ahead of the consumer. `client` is `write`'s.

            for sample in shardmr.read("raw/").window(4).map(augment).shuffle(): ...
        """
        return self.rewindow(blocks_per_window, bytes_per_window=bytes_per_window, client=client)

    def rewindow(
        self,
        blocks_per_window: int | None = None,
        preserve_epoch: bool = True,
        *,
        bytes_per_window: float | None = None,
        client: Any = None,
    ) -> Dataset:
        """Cut new windows. With `preserve_epoch=False`, one may hold the end of an epoch and the start of the next."""
        from shardmr.engine.cluster.config_file import load_early
        from shardmr.engine.cluster.connect import default_client

        load_early(client or default_client())
        if bytes_per_window is None:
            blocks_per_window = checked_count(
                "blocks_per_window", 10 if blocks_per_window is None else blocks_per_window
            )
        elif blocks_per_window is not None or not (isinstance(bytes_per_window, int | float) and bytes_per_window >= 1):
            raise UsageError("Give either blocks_per_window, or bytes_per_window as a number such as 1e9.")
        return Dataset(
            *planning.windowed(self._pipeline(), Window(blocks_per_window, bytes_per_window, preserve_epoch, client))
        )

    def split(self, n: int, equal: bool = False) -> list[Dataset]:
        """`n` disjoint pieces, to send to Dask tasks or ranks. No op runs on a sample twice.

        With `equal` they have exactly as many samples each, and fewer than `n` are left out.
        """
        return [Dataset(*piece) for piece in split(self._pipeline(), checked_count("n", n), equal)]

    # Running it

    def __iter__(self) -> Iterator[Any]:
        """The samples, in order. Leaving the loop ends every thread, process and task that it started."""
        return iterate(self._pipeline())

    def iter_epochs(self) -> Iterator[Dataset]:
        """Each epoch of a `repeat`, as a dataset to iterate once. Batches then end with their epoch."""
        return self._apart("epoch")

    def iter_windows(self) -> Iterator[Dataset]:
        """Each window, as a dataset to iterate once."""
        return self._apart("window")

    def _apart(self, unit: str) -> Iterator[Dataset]:
        with closing(epochs_or_windows(self._pipeline(), unit == "window")) as found:
            for number, run in enumerate(found):
                yield Dataset(LoopSamples(f"{unit} {number} of {self}", run))

    def count(self, *, client: Any = None, scratch: PathLike | None = None, progress: bool | None = None) -> int:
        """The number of samples. If no op changes it, this comes from records and indexes, and no op runs."""
        source, its_ops = self._for_tasks("count")
        with planning_with(options := Options(client, scratch=scratch, progress=progress)):
            known = source.count() if all(map(planning.keeps_count, its_ops)) else None
        fold = reductions.Fold(int, reductions.add_one, operator.add, "count")
        return self._reduce(fold, options, is_light=True) if known is None else known

    def reduce(
        self,
        init: Callable[[], Any],
        step: Callable[[Any, Any], Any],
        combine: Callable[[Any, Any], Any],
        *,
        client: Any = None,
        pool: int | None = None,
        scratch: PathLike | None = None,
        progress: bool | None = None,
    ) -> Any:
        """Fold runs of samples with `step(value, sample)`, each from `init()`, and join the runs with `combine(a, b)`.

        Runs are cut and joined in a fixed order, so the result is the same on any number of workers. With `scratch`,
        an interrupted reduction resumes.

            total = dataset.reduce(int, lambda total, sample: total + len(sample["txt"]), operator.add)
        """
        return self._reduce(
            reductions.Fold(init, step, combine), Options(client, pool, scratch=scratch, progress=progress)
        )

    def reduce_by(
        self,
        key: Key,
        init: Callable[[], Any],
        step: Callable[[Any, Any], Any],
        combine: Callable[[Any, Any], Any],
        *,
        client: Any = None,
        pool: int | None = None,
        scratch: PathLike | None = None,
        progress: bool | None = None,
    ) -> dict[Any, Any]:
        """`reduce` for each key, as a dict in the order of first appearance. No sample leaves its task."""
        return self._reduce(
            reductions.FoldBy(init, step, combine, key=checked_key(key)),
            Options(client, pool, scratch=scratch, progress=progress),
        )

    def count_by(
        self, key: Key = "cls", *, client: Any = None, scratch: PathLike | None = None, progress: bool | None = None
    ) -> dict[Any, int]:
        """The number of samples for each label, or for any other key."""
        fold = reductions.FoldBy(int, reductions.add_one, operator.add, "count_by", checked_key(key))
        return self._reduce(fold, Options(client, scratch=scratch, progress=progress), is_light=True)

    def channel_stats(
        self,
        field: str | None = None,
        *,
        client: Any = None,
        scratch: PathLike | None = None,
        progress: bool | None = None,
    ) -> reductions.ChannelStats:
        """Each channel's `mean` and `std`, from 0 to 1. Every pixel counts the same, whatever its image's size."""
        step = functools.partial(reductions.ChannelSums.with_image, field=field)
        return self._reduce(
            reductions.Fold(reductions.ChannelSums, step, operator.add, "channel_stats"),
            Options(client, scratch=scratch, progress=progress),
        ).stats()

    def _reduce(self, fold: reductions.Fold, options: Options, is_light: bool = False) -> Any:
        from shardmr.engine.jobs.reduce import reduce

        return reduce(*self._for_tasks(str(fold)), fold, options, is_light)

    def show(
        self,
        n: int = 16,
        labels: Fields | Callable[[Any], Any] | None = None,
        *,
        masks: Fields = (),
        boxes: Fields = (),
    ) -> Grid:
        """The first `n` samples as a grid, with their images, masks, boxes, text, audio and clips.

        `labels` names the fields or columns to put under each, or is a function of the sample; by default it is all the
        other fields. Name `masks` and `boxes` if neither an image op nor their names tell what they are.

            dataset.shuffle(1000).show(24, labels="cls score").save("samples.html")
        """
        from shardmr.viewing.grid import show

        return show(self._pipeline(), n, labels, masks, boxes)

    def describe(self, *columns: str) -> Description:
        """Counts, quantiles and a histogram for each of these columns or fields, or for all the columns.

        print(dataset.describe("cls", "json.score"))
        """
        from shardmr.viewing.description import describe, names_to_describe

        subset, ops = subsets.as_subset(self._pipeline(), "describe")
        selector = subset.selector(subset.inner.finished_parts())
        return describe(selector, names_to_describe(selector, columns, lambda: next(iter(self), None)), ops)

    def explain(self) -> str:
        """The source and the ops, one a line, and how they would run. No sample is read."""
        return explain(self._pipeline())

    @lists_job_options
    def write(self, out: Names, **options: Unpack[JobOptions]) -> Report[Dataset]:
        """Make one output shard of each input shard, on Dask, and wait. Running it again does only what is missing.

        Each shard appears whole or not at all, and its bytes do not depend on where or how it ran.

            report = shardmr.read("raw/").map(shardmr.image.Resize(256)).write("small/")

        Args:
            out: A folder, a pattern with `%06d`, or a list or brace pattern with one name for each input.
            client: A Dask client, cluster, address, scheduler file or cluster file; "inline" for this thread. By default
                the current client, or `SHARDMR_CLUSTER`, or else "local": a cluster for the length of the job.
            pool: Child processes for each task; 0 runs the ops in the task. By default, enough to fill the cores.
            ordered: Keep the input's order. With False, samples are written as they finish.
            max_failures: How many samples may fail, and be set aside, before the job does.
            max_failure_rate: The same as a share of all samples. If both are given, both must hold.
            existing: "check" reuses finished shards, redoes those whose input changed, and stops if the code changed.
                "keep" trusts finished shards, and "overwrite" redoes all.
            version: Stands for the code in that check, in place of its hash.
            quality: For JPEG, WebP and AVIF fields that have to be encoded.
            timeout: Seconds that one sample may take.
            progress: False keeps stderr quiet.
            retry_failed: Run the failed samples of finished shards again, and merge their results into those.
            dry_run: Change nothing; the report says what would run, and why.
            scratch: A folder, reachable by all workers, for the spills of an exchange. By default in `out`.
            worker_timeout: Seconds to wait for a cluster's first worker, or for one with the GPUs asked for. By default
                an hour for a cluster object or file, which may be queueing for them, and else a minute.
            storage_options: For `out`. By default the source's, if it is the same kind of store.
            columns: Columns to compute in the same pass, as `with_columns` takes them. Readers of `out` have them.
        """
        return self.submit(out, **options).result()

    @lists_job_options
    def submit(self, out: Names, **options: Unpack[JobOptions]) -> Job[Dataset]:
        """Start `write` in the background. `job.dataset` can be trained on at once.

        After an op across shards, this returns only when the first half of its exchange is done.
        """
        from shardmr.engine.jobs.driver import Driver
        from shardmr.engine.jobs.handle import OwnJob

        return OwnJob(
            Driver(*self._for_tasks("write"), out, Options(**options)), lambda catalog: Dataset(Shards(catalog))
        )

    @lists_job_options
    def write_table(self, out: Names, **options: Unpack[JobOptions]) -> Report[Dataset]:
        """As `write`, with a Parquet file for each input shard, and a typed column for each field and for `__key__`.

        Text, numbers, JSON and `npy` arrays are decoded, and other files stay bytes. It needs the `parquet` extra.

            dataset.select("txt score emb.npy").write_table("meta/")
        """
        from shardmr.engine.jobs.driver import Driver
        from shardmr.engine.jobs.handle import OwnJob
        from shardmr.engine.jobs.table_sink import TableSink

        driver = Driver(*self._for_tasks("write"), out, checked := Options(**options), TableSink.of(checked))
        return OwnJob(driver, lambda catalog: Dataset(tables.stored_source(catalog))).result()

    def loader(
        self,
        batch_size: int | None,
        shuffle: bool | Literal["full"] = True,
        seed: int = 0,
        workers: Any = None,
        device: Any = None,
        format: Literal["torch", "numpy"] = "torch",
        drop_last: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        on_device: Sequence[Any] = (),
        images: FieldsOrSlots | None = None,
        masks: FieldsOrSlots | None = None,
        boxes: FieldsOrSlots | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        on_batch: Callable[[Any], Any] | None = None,
        weights: Definition | None = None,
        balance: Definition | None = None,
        bucket_by: Definition | None = None,
        length: Definition | None = None,
        max_total: float | None = None,
        pad_last: bool = False,
        on_error: Literal["raise", "replace"] = "raise",
        max_failures: int | None = None,
    ) -> Loader:
        """Batches for training: each sample once an epoch, in an order that the seed and the epoch fix.

        A step holds the same samples for any number of ranks and workers with the same global batch size.

            for images, labels in dataset.decode().to_tuple("jpg cls").loader(256, device="cuda"): ...

        Args:
            batch_size: Samples a batch on this rank. None with `max_total`.
            shuffle: "full" is a true permutation, at the price of one read a sample.
            workers: Child processes that run the ops; 0 for this thread; or a Dask client, to use its workers. By
                default, this rank's share of the cores.
            device: Where the tensors go. For CUDA they are pinned and copied ahead of the step.
            on_device: Ops from `shardmr.device`, or functions, applied there to each batch of images.
            format: "torch" gives images as NCHW tensors, and "numpy" as NHWC arrays. Text and bytes come as lists.
            images: The fields or slots that are images; no others are then. By default each value's origin tells.
            masks, boxes: Those that `on_device` must move with the images, unless an image op has named them.
            drop_last: With False, a last short batch delivers what is left, for evaluation.
            pad_last: Fill a short batch with repeats, so that all ranks' are equal. `loader.valid` says how many count.
            rank, world_size: By default from `torch.distributed`, then from the variables of torchrun or srun.
            collate: Makes a batch of a list of samples, in the workers: `shardmr.Pad`, or a function.
            on_batch: Changes each whole batch, on the device, after `on_device`.
            weights: A column. Samples are drawn in proportion to it, and an epoch keeps its length.
            balance: A column. Each of its values is drawn equally often.
            bucket_by: A column. Each global batch has one value of it.
            length: A column, or a field with a length. Each batch has samples of similar lengths.
            max_total: Sizes each batch so that its count times its longest length is about this, on each rank.
            on_error: "replace" trains on another sample in place of one that fails, and lists it in `loader.failures`.
            max_failures: How many different samples a rank may replace. By default any number.
        """
        from shardmr.loader.arguments import check_together
        from shardmr.loader.batch_builder import BatchBuilder
        from shardmr.loader.delivery import Delivery
        from shardmr.loader.loader import Loader
        from shardmr.loader.order.options import OrderOptions

        pipeline = subsets.attaching(planning.plan(self._pipeline(), "loader", shuffle=bool(shuffle)).pipeline)
        pack: Any = next((op for op in pipeline.ops if op.packs), None)
        order = OrderOptions(
            batch_size, shuffle, drop_last, pad_last, weights, balance, bucket_by, length, max_total, pack
        )
        named = {Kind.IMAGE: images, Kind.MASK: masks, Kind.BOXES: boxes}
        check_together(order, named, on_device, collate, on_batch, on_error, max_failures)
        return Loader(
            pipeline, order, builder=BatchBuilder.of(pipeline, named, collate, on_error == "replace"),
            delivery=Delivery(format, device, on_device), seed=seed, workers=workers, rank=rank, world_size=world_size,
            on_batch=on_batch, max_failures=max_failures,
        )  # fmt: skip

    def to_torch(self, *, rank: int | None = None, world_size: int | None = None) -> TorchDataset:
        """An `IterableDataset` for a stock `DataLoader`, with distinct shards for each rank and worker.

        It allows every op, but has no exact resume, and ranks may get different numbers of samples.
        """
        rank_discovery.resolve(rank, world_size)
        return TorchDataset(*self._pipeline(), (rank, world_size))


def _tunable(name: str, value: int) -> int:
    return value if value == AUTOTUNE else checked_count(name, value)


def _parallel(calls: int | None, processes: bool, ordered: bool) -> Parallel | None:
    if calls is None and not processes:
        return None
    return Parallel(AUTOTUNE if calls is None else _tunable("num_parallel_calls", calls), processes, ordered)
