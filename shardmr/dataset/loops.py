"""The methods of `Dataset` that shape a loop: batches, caches, epochs and windows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal

from shardmr.common.arguments import checked_count
from shardmr.common.errors import UsageError
from shardmr.dataset.base import DatasetBase, parallel_of, tunable
from shardmr.dataset.split import split
from shardmr.ops.base import AUTOTUNE
from shardmr.ops.dataset_ops import CacheAt
from shardmr.ops.loop_ops import KEPT_BYTES, Batch, Cache, Interleave, Prefetch, Repeat, Skip, Take, Unbatch, Window
from shardmr.ops.per_sample import (
    Shuffle,
)
from shardmr.plan.epochs import check_ends
from shardmr.run.loops.epochs import LoopSamples, epochs_or_windows, executed
from shardmr.run.loops.windows import log_windows
from shardmr.sources.base import Chosen
from shardmr.storage.location import Location, PathLike

if TYPE_CHECKING:
    from typing_extensions import Self


class LoopMethods(DatasetBase):
    def shuffle(self, buffer: int | None = None, seed: int = 0) -> Self:
        """Shuffle through a buffer of this many samples, within each epoch or window. A job shuffles each shard.

        The seed and the epoch fix the order. After `window`, no `buffer` means the whole window.
        """
        if buffer is None and not any(isinstance(op, Window) for op in self._ops):
            raise UsageError(
                "shuffle needs a buffer's size, unless it follows window. For all samples, use shuffle_all."
            )
        return self._then(Shuffle(None if buffer is None else checked_count("buffer", buffer), seed))

    def batch(self, n: int, drop_remainder: bool = False, *, format: Literal["numpy", "torch"] = "numpy") -> Self:
        """Collate every `n` samples into a batch, as a loader does. A `map` after this gets whole batches.

        Images are NHWC arrays, or with `format="torch"` NCHW tensors.
        """
        if format not in ("numpy", "torch"):
            raise UsageError(f'format={format!r} must be "numpy" or "torch".')
        return self._then(Batch(checked_count("n", n), drop_remainder, format))

    def unbatch(self) -> Self:
        """Take batches apart into samples."""
        return self._then(Unbatch())

    def take(self, n: int) -> Self:
        """The first `n` samples."""
        return self._then(Take(checked_count("n", n, 0)))

    def skip(self, n: int) -> Self:
        """All but the first `n` samples."""
        return self._then(Skip(checked_count("n", n, 0)))

    def interleave(
        self,
        fn: Callable[[Any], Iterable[Any]],
        cycle_length: int = 4,
        num_parallel_calls: int | None = None,
        *,
        block_length: int = 1,
        ordered: bool = True,
    ) -> Self:
        """Take `block_length` samples in turn from `cycle_length` of the datasets or iterables that `fn(sample)` gives.

        `num_parallel_calls` (or `AUTOTUNE`) threads open and read them. That changes no order, unless `ordered=False`.

            shardmr.from_items(urls).interleave(shardmr.read, 8, shardmr.AUTOTUNE)
        """
        if not callable(fn):
            raise UsageError(f"interleave needs a function from a sample to a dataset, and got {fn!r}.")
        if cycle_length == AUTOTUNE:
            raise UsageError("cycle_length decides the order, so it cannot be tuned. Tune num_parallel_calls.")
        lengths = checked_count("cycle_length", cycle_length), checked_count("block_length", block_length)
        return self._then(Interleave(fn, *lengths, parallel_of(num_parallel_calls, False, ordered)))

    def prefetch(self, n: int = AUTOTUNE) -> Self:
        """Run all that comes before on a thread, up to `n` samples or batches ahead of the consumer."""
        return self._then(Prefetch(tunable("n", n)))

    def cache(
        self,
        path: PathLike | None = None,
        *,
        max_bytes: float = KEPT_BYTES,
        storage_options: Mapping[str, Any] | None = None,
        version: object = None,
    ) -> Self:
        """Keep the samples of the first whole pass, for later ones. A pass that was left early does not count.

        Without `path`, `max_bytes` stay in memory and the rest in a temporary file. With one, a job first writes them
        there as shards, which later programs and loaders use until the input or the code changes. A `version` stands
        for the code and for what a generator gives, as in `write`.
        """
        if path is None:
            if version is not None or storage_options is not None:
                raise UsageError("version= and storage_options= are for a cache in a folder. Give it a path.")
            if not isinstance(max_bytes, int | float) or max_bytes < 0:
                raise UsageError(f"max_bytes={max_bytes!r} must be a number of bytes, such as 4e9.")
            return self._then(Cache(max_bytes=max_bytes))
        return self._then(CacheAt(Location.of(path, storage_options), version))

    def repeat(self, n: int | None = None) -> Self:
        """`n` epochs, or endlessly many. Each has new draws and orders.

        The ops before this run once and are cached, up to the first random op, `shuffle` or `mix`. A bare read
        is read again, unless `fully_executed()` precedes this.
        """
        return self._then(Repeat(None if n is None else checked_count("n", n, 0), keeps=False))

    def fully_executed(self) -> Self:
        """Compute all the samples now, and keep them as `cache()` does."""
        check_ends(self._pipeline(), "fully_executed")
        return type(self)(Chosen(f"{self}.fully_executed()", executed(self._pipeline())))

    def window(
        self, blocks_per_window: int | None = None, bytes_per_window: float | None = None, *, client: Any = None
    ) -> Self:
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
    ) -> Self:
        """Cut new windows. With `preserve_epoch=False`, one may hold the end of an epoch and the start of the next."""
        from shardmr.cluster.config_file import load_early
        from shardmr.cluster.connect import default_client

        load_early(client or default_client())
        if bytes_per_window is None:
            blocks_per_window = checked_count(
                "blocks_per_window", 10 if blocks_per_window is None else blocks_per_window
            )
        elif blocks_per_window is not None or not (isinstance(bytes_per_window, int | float) and bytes_per_window >= 1):
            raise UsageError("Give either blocks_per_window, or bytes_per_window as a number such as 1e9.")
        windowed = self._then(Window(blocks_per_window, bytes_per_window, preserve_epoch, client))
        if (window := [op for op in windowed._ops if isinstance(op, Window)][-1]).known_epochs:
            log_windows(window, windowed._source.parts())
        return windowed

    def split(self, n: int, equal: bool = False) -> list[Self]:
        """`n` disjoint pieces, to send to Dask tasks or ranks. No op runs on a sample twice.

        With `equal` they have exactly as many samples each, and fewer than `n` are left out. Pieces that are written
        into one folder are the tasks of a job array: the folder is finished when all of them are.
        """
        return [type(self)(*piece) for piece in split(self._pipeline(), checked_count("n", n), equal)]

    def iter_epochs(self) -> Iterator[Self]:
        """Each epoch of a `repeat`, as a dataset to iterate once. Batches then end with their epoch."""
        return self._apart("epoch")

    def iter_windows(self) -> Iterator[Self]:
        """Each window, as a dataset to iterate once."""
        return self._apart("window")

    def _apart(self, unit: str) -> Iterator[Self]:
        with closing(epochs_or_windows(self._pipeline(), unit == "window")) as found:
            for number, run in enumerate(found):
                yield type(self)(LoopSamples(f"{unit} {number} of {self}", run))
