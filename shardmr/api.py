"""The public functions that make a dataset, and those that run or attach to work without one."""

from __future__ import annotations

import builtins
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

from shardmr.common.arguments import Fields, checked_count, checked_dtype, checked_fields
from shardmr.common.errors import UsageError
from shardmr.dataset import Dataset
from shardmr.loader.torch_dataset import TorchDataset
from shardmr.ops.base import describe
from shardmr.ops.rewriting import excusing_text
from shardmr.run.loops.iterate import map_in_pool
from shardmr.run.loops.mix import Mixed
from shardmr.run.loops.schedule import Schedule, Shares
from shardmr.run.tasks.options import JobOptions, Options, lists_job_options
from shardmr.sources.files import Classes, Files, checked_classes
from shardmr.sources.frames import Frame, is_frame
from shardmr.sources.key_files import keys_in
from shardmr.sources.memory import Generated, Items
from shardmr.sources.shards import Shards
from shardmr.sources.table_formats.table_file import Dialect, checked_dialect
from shardmr.sources.tables import Tables, stored_source
from shardmr.sources.tokens import Tokens
from shardmr.sources.torch_items import TorchItems
from shardmr.storage.cache import ShardCache
from shardmr.storage.catalog import Catalog, Names, locate
from shardmr.storage.commits import OURS
from shardmr.storage.job_files import SILENT_SECONDS, JobFiles
from shardmr.storage.location import Location, PathLike
from shardmr.storage.origins import assigned

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from shardmr.run.jobs.handle import Job, Report
    from shardmr.run.removal.takedown import Removal

_MOST_RANGE_SHARDS = 100_000


def read(
    source: Names,
    follow: bool = False,
    cache_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    partial: bool = False,
    follow_timeout: float = SILENT_SECONDS,
    cache_size: float = 50e9,
    index: PathLike | bool = True,
) -> Dataset:
    """The samples of tar shards, plain or compressed.

        shardmr.read("s3://bucket/train-{0000..0999}.tar")

    Args:
        source: A path, URL, folder, glob, brace pattern, `-`, `pipe:COMMAND`, or a list of these. A `Path`, or the
            name of a file that exists, is taken literally.
        follow: Read a job's output while it runs, waiting for each shard. Otherwise an unfinished job is refused.
        cache_dir: A local folder that keeps copies of the shards, `cache_size` bytes at most.
        storage_options: For the store's fsspec driver.
        partial: Read the shards that an unfinished job has made so far.
        follow_timeout: Seconds without a heartbeat after which a followed job counts as gone.
        index: A folder of indexes that all hosts share, as `shardmr index -o` fills it. By default they are looked for
            beside the shards. False uses none, and no counts that the data set has published.
    """
    if not (isinstance(cache_size, Real) and cache_size >= 0):
        raise UsageError(f"cache_size={cache_size!r} must be a number of bytes, such as 25e9.")
    cache = None if cache_dir is None else ShardCache(os.path.abspath(os.path.expanduser(cache_dir)), cache_size)
    items = tuple(locate(source, storage_options))
    indexes = (
        index
        if isinstance(index, bool)
        else Location.of(index, assigned(storage_options, (own.url for own, _ in items), [index]))
    )
    if isinstance(indexes, Location) and indexes.is_local and not os.path.isdir(indexes.url):
        raise UsageError(
            f"There is no folder of indexes {indexes}. Check its name, or make it with `shardmr index -o`."
        )
    return Dataset(Shards(Catalog(items, follow, follow_timeout, partial, cache, indexes)))


def from_files(
    folder: PathLike,
    *,
    samples_per_shard: int = 1000,
    classes: Classes | None = None,
    dotted_fields: bool | None = None,
    metadata: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Loose files as samples: those that share a stem make one, with a field for each extension.

    If the files lie in subfolders, `cls` numbers those in sorted order, also below splits such as train/ and test/.
    `.jpeg` becomes the field `jpg`. If any name has further dots, keys get `_` in their place, and every sample keeps
    its original path in `name.txt`.

    Args:
        classes: The class folders' names in order, or a dict of their numbers. False gives no `cls`.
        dotted_fields: Split names at their first dot, so that `a.seg.png` is the field `seg.png` of the sample `a`. By
            default that is done where the other files make it clear.
        metadata: Add the columns of each `metadata.csv`, `.jsonl` or `.parquet`, by its `file_name`. That is the
            default, if there is one. False takes it for any other file.
    """
    size = checked_count("samples_per_shard", samples_per_shard)
    return Dataset(Files(Location.of(folder, storage_options), size, checked_classes(classes), dotted_fields, metadata))


def from_items(items: Iterable[Any], *, samples_per_shard: int = 1000) -> Dataset:
    """Values from memory. A dict without a `__key__` gets its number as one."""
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping):
        raise UsageError(f"from_items takes a list of samples, not a {type(items).__name__}.")
    return Dataset(Items("from_items", list(items), checked_count("samples_per_shard", samples_per_shard)))


def range(start: int, stop: int | None = None, step: int = 1, *, samples_per_shard: int = 1000) -> Dataset:
    """Whole numbers, as Python's `range` gives them."""
    try:
        numbers = builtins.range(start) if stop is None else builtins.range(start, stop, step)
        size = max(checked_count("samples_per_shard", samples_per_shard), -(-len(numbers) // _MOST_RANGE_SHARDS))
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"range takes whole numbers, and a step that is not 0: {error}") from None
    return Dataset(Items("range", numbers, size))


def from_generator(fn: Callable[..., Iterable[Any]], args: Sequence[Any] = ()) -> Dataset:
    """What `fn(*args)` yields, as one shard. It is called for each pass. A dict without a key gets its number as one."""
    if not callable(fn):
        raise UsageError(f"from_generator takes a function that it can call for each pass, not a {type(fn).__name__}.")
    return Dataset(Generated(f"from_generator({describe(fn)})", functools.partial(fn, *args)))


def mix(
    datasets: Iterable[Dataset] | Mapping[str, Dataset],
    weights: Iterable[float] | Mapping[str, float] | Schedule | None = None,
    seed: int = 0,
    *,
    until: Literal["first", "all"] = "first",
    each_rank: bool = False,
) -> Dataset:
    """Draw each sample from one of the datasets, by weight and seed. The weights hold to the end, also in a loader.

    It ends when the first dataset runs out; a loader's next epoch goes on with the rest of the others. With
    `until="all"`, datasets start again until every one has run out. In a loader every stretch of steps has the weights,
    and so does each rank's part of a step, which is what `each_rank` asks for. A dict names the datasets, for
    `loader.seen`. The weights may then be a dict too. Mixes nest. In a stream or a loop, a `Schedule` changes the weights.

        shardmr.mix({"web": web, "books": books}, [0.8, 0.2]).loader(256)
    """
    members = [] if isinstance(datasets, Dataset) else datasets
    named: dict[Any, Any] = dict(members.items() if isinstance(members, Mapping) else enumerate(members))
    if isinstance(datasets, Mapping) and not all(isinstance(name, str) and name and "/" not in name for name in named):
        raise UsageError(f"The names in a mix must be text without a slash: got {list(named)}.")
    listed = list(named.values())
    if not listed or not all(isinstance(dataset, Dataset) for dataset in listed) or until not in ("first", "all"):
        raise UsageError('mix takes a list or a dict of datasets, and until="first" or "all".')
    shares = Shares([1.0] * len(listed) if weights is None else weights, list(named))
    are_used = dict(zip(named, shares.without_unused(), strict=True))
    branches = tuple(dataset._pipeline() for name, dataset in named.items() if are_used[name])
    packs = {own.ops[-1] if own.ops and own.ops[-1].packs else None for own in branches}
    if len(packs) > 1 or None in packs or not all(are_used.values()):
        branches = tuple(own._replace(ops=excusing_text(own.ops)) for own in branches)
    names, schedule = tuple(sorted(named, key=lambda name: not are_used[name])), shares if shares.points[1:] else None
    return Dataset(Mixed(branches, shares.points[0], seed, until == "all", each_rank, names=names, schedule=schedule))


def from_table(
    path: Any,
    key: str | None = None,
    *,
    delimiter: str | None = None,
    encoding: str | None = None,
    header_line: int | None = None,
    names: Fields | None = None,
    quoting: bool | Literal["shardmr"] | None = None,
    columns: Fields | None = None,
    into: str | None = None,
    files: Mapping[str, str] | None = None,
    root: PathLike | Iterable[PathLike] | None = None,
    recursive: bool = False,
    samples_per_shard: int | None = None,
    segments: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The rows of CSV, TSV, JSON Lines or Parquet files, or of a DataFrame, with a field for each column, named in lower case.

    `__key__` comes from the column `key`, by default one named `__key__` or `key`, and else from the row's number.
    Text stays text: nothing is taken for a number or for missing. The delimiter, the encoding and the header's line
    are worked out unless they are given. A bad row is a failed sample.

        shardmr.from_table("cc3m.tsv", names=["txt", "url"], quoting=False)

    Args:
        names: The columns of a CSV or TSV without a header. With `header_line`, they replace that header.
        quoting: Whether a cell may be enclosed in quotes. "shardmr" reads what `shardmr tsv --nokey` prints.
        columns: Read only these columns, and the key's.
        into: Gather the small columns in this one field, such as "json".
        files: For each field, the column that holds its file or names it, from the table's folder. With a `*`, as
            in `{"*.jpg": "image"}`, a row may have any number of files, and they are `0.jpg`, `1.jpg` and so on.
        root: One or more folders that those files may also lie in, and where a local table's paths may also start.
        segments: Whether the columns `offset` and `duration` select a stretch of an audio file, as in NeMo's manifests.
        recursive: Also read a folder's subfolders.
        samples_per_shard: Split each file into shards of this many rows. By default a file makes one shard.
    """
    if root is not None and not files:
        raise UsageError("root= says where the files of files= may lie. Give that too, or leave root= out.")
    roots = [] if root is None else [root] if isinstance(root, str | os.PathLike) else root
    folders = tuple(Location.of(folder).url for folder in roots)
    dialect = Dialect(
        key, delimiter, encoding, header_line, quoting=quoting, into=into, roots=folders, segments=bool(segments)
    )
    size = None if samples_per_shard is None else checked_count("samples_per_shard", samples_per_shard)
    dialect = checked_dialect(dialect, names, columns, files)
    if is_frame(path):
        if recursive or storage_options:
            raise UsageError("recursive= and storage_options= are for files, and this table is in memory.")
        return Dataset(Frame.of(path, dialect, size))
    items = tuple(locate(path, storage_options))
    if not items or (delimiter is not None and len(delimiter) != 1):
        raise UsageError("from_table takes at least one file, and a delimiter of one character.")
    return Dataset(Tables(items, dialect, bool(recursive), size))


def from_tokens(
    path: Names,
    dtype: Any = None,
    *,
    eos: int | None = None,
    length: int | None = None,
    samples_per_shard: int = 20_000,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Files of token ids, as samples with the field `ids.npy`. For Megatron's `.bin` with its `.idx`, each is a document.

    Args:
        path: A file, what Megatron calls its prefix, a folder of `.bin` files, a glob, or a list of these.
        dtype: For flat ids without an index, as nanoGPT has them. The headers of NumPy and of llm.c tell it themselves.
        eos: Cut flat ids after each of this id. That takes a pass over them.
        length: Otherwise, cut them into samples of so many ids, by default 2,048. A file's last may have fewer.
    """
    if not (items := tuple(locate(path, storage_options))) or (eos is not None and length is not None):
        raise UsageError("from_tokens takes at least one file, and only one of eos= and length=.")
    eos = None if eos is None else checked_count("eos", eos, 0)
    length = None if length is None else checked_count("length", length)
    return Dataset(
        Tokens(items, checked_dtype(dtype), eos, length, checked_count("samples_per_shard", samples_per_shard))
    )


def from_torch(dataset: Any, fields: Fields | None = None, *, samples_per_shard: int = 1000) -> Dataset:
    """The items of a PyTorch dataset, with `fields` naming the slots of a tuple.

    By default names follow types: a PIL image is `png`, an int `cls`, an array or tensor `npy`, and text `txt`. An
    iterable dataset makes one shard.

        shardmr.from_torch(torchvision.datasets.CIFAR10("data"), "png cls").write("cifar/")
    """
    items = TorchItems(dataset, None if fields is None else checked_fields([fields]))
    is_iterable = any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)
    if is_iterable or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        if not isinstance(dataset, Iterable):
            raise UsageError(f"A {type(dataset).__name__} is not a dataset: it has neither __getitem__ nor __iter__.")
        return Dataset(Generated(f"from_torch({type(dataset).__name__})", items.iterate))
    size = checked_count("samples_per_shard", samples_per_shard)
    return Dataset(Items("from_torch", builtins.range(len(dataset)), size)).map(items)


@lists_job_options
def map_shards(
    fn: Callable[..., Any],
    pairs: Iterable[tuple[PathLike, PathLike]],
    *,
    decoder: str | None = None,
    **options: Unpack[JobOptions],
) -> Report[Dataset]:
    """Write `fn(sample)` for each sample of each (input, output) pair of shards. The options are `Dataset.write`'s.

    shardmr.map_shards(process_sample, [("in-0.tar", "out-0.tar")], decoder="pil", pool=8)
    """
    listed = list(pairs)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in listed):
        raise UsageError("pairs must hold (input, output) pairs of shard names.")
    given = options["storage_options"] = assigned(options.get("storage_options"), itertools.chain(*listed))
    inputs, outputs = ([Location.of(pair[side], given) for pair in listed] for side in (0, 1))
    dataset = read(inputs)
    return (dataset.decode(decoder) if decoder else dataset).map(fn).write(outputs, **options)


def remove(
    shards: Names,
    keys: Iterable[str] | PathLike,
    *,
    dry_run: bool = False,
    client: Any = None,
    progress: bool | None = None,
    cache_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Removal:
    """Take the samples with these keys out of their shards for good, and return their number.

    Only the shards that hold them are written again. They also leave the columns, the failed samples and this host's
    caches, and no job writes them into that folder again. If the call is interrupted, make it again.

        shardmr.remove("raw/", ["000017"], dry_run=True)

    Args:
        keys: A list, or a file with a key on each line or with a column of keys.
        cache_dir: A cache of shards that an earlier release has filled. Others are found without it.
    """
    from shardmr.run.removal import takedown

    catalog = Catalog(tuple(locate(shards, storage_options)))
    wanted = keys_in(keys, "remove", Shards(catalog).home().lent_options)
    cache = None if cache_dir is None else ShardCache(os.path.abspath(os.path.expanduser(cache_dir)), 0)
    return takedown.remove(catalog, wanted, Options(client, progress=progress, dry_run=dry_run), cache)


def attach(job: PathLike, *, client: Any = None, storage_options: Mapping[str, Any] | None = None) -> Job[Dataset]:
    """A job that another process runs or ran, named by its output, or by its id on the cluster `client`.

    An id stands for one run, and a submitted script's for the job that it started last. This process must be able to
    reach the output.

        report = shardmr.attach("s3://bucket/small/").result()
    """
    from shardmr.cluster.scheduler_client import scheduler_client
    from shardmr.monitor.status import jobs_in
    from shardmr.run.jobs.handle import Job

    run = None
    if is_id(job, client):
        with scheduler_client(client) as scheduler:
            found = scheduler.writer(str(job))
        run, files = found["id"], [JobFiles(Location.of(folder, storage_options), id) for folder, id in found["files"]]
        files[0].file("state").stat()
    else:
        files = jobs_in(Location.of(job, storage_options))[1]
    return Job(files, lambda catalog: Dataset(stored_source(catalog)), run)


def is_id(job: PathLike, client: Any) -> bool:
    is_hex = isinstance(job, str) and re.fullmatch("[0-9a-f]{4,12}", job)
    return bool(is_hex) and not os.path.isdir(f"{job}/{OURS}") and (client is not None or not os.path.exists(job))


def distributed_map_unordered(
    fn: Callable[..., Any], pairs: Iterable[Any], *, client: Any = None, progress: bool | None = None
) -> list[Any]:
    """Call `fn(*pair)` for each pair as a Dask task, and return the results in completion order.

    The first exception stops the rest. A call may run twice if its worker dies, and nothing is remembered between runs.
    """
    from shardmr.run.gather import maps

    calls = [tuple(pair) if isinstance(pair, tuple | list) else (pair,) for pair in pairs]
    return maps.distributed(fn, calls, client, progress is not False)


def imap_unordered(fn: Callable[[Any], Any], items: Iterable[Any], pool: int | None = None) -> Iterator[Any]:
    """Yield `fn(item)` in completion order, from `pool` child processes (0 for none; by default one a free core).

    Only a few items are taken ahead of the consumer. A dead child is an error, not a hang, and it works inside a Dask
    worker. Given a dataset, the children do its decoding too.
    """
    from shardmr.cluster import task_context
    from shardmr.run.gather import maps

    size = task_context.default_pool_size() if pool is None else checked_count("pool", pool, 0)
    if size and isinstance(items, Dataset | TorchDataset):
        pipeline, seed = (items._pipeline(), 0) if isinstance(items, Dataset) else items._next_pass()
        return map_in_pool(pipeline, seed, fn, size)
    return maps.pooled(fn, items, size)


class WebDataset(TorchDataset):
    """Decoded samples for a stock `DataLoader`, with distinct shards for each worker and `torch.distributed` rank.

    It yields dicts, or with `extensions="jpg cls"` tuples, and `transforms` then holds a function for each slot.
    `shuffle` is the size of a buffer. `decoder=None` leaves fields as bytes.
    """

    def __init__(
        self,
        urls: Names,
        extensions: Fields | None = None,
        decoder: str | None = "rgb",
        transforms: Sequence[Callable[[Any], Any] | None] | Callable[[Any], Any] | None = None,
        shuffle: int = 0,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        dataset = read(urls, storage_options=storage_options)
        if shuffle:
            dataset = dataset.shuffle(1000 if shuffle is True else shuffle)
        if decoder:
            dataset = dataset.decode(decoder, only=extensions)
        if extensions is not None:
            dataset = dataset.to_tuple(extensions)
        if transforms is not None:
            if extensions is None:
                raise UsageError(
                    'transforms has a function for each slot of a tuple. Name the slots, as in extensions="jpg cls".'
                )
            dataset = dataset.map_tuple(*[transforms] if callable(transforms) else transforms)
        super().__init__(dataset._source, dataset._ops, None)
