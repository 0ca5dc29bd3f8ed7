"""The `Dataset`, with the methods that show, write and load it. Its other methods are in this package, by topic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from shardmr.common.arguments import Fields, FieldsOrSlots, checked_count, checked_dtype
from shardmr.common.errors import UsageError
from shardmr.common.other_apis import METHODS, NoLengthError
from shardmr.dataset.across import AcrossMethods
from shardmr.dataset.columns import ColumnMethods
from shardmr.dataset.loops import LoopMethods
from shardmr.dataset.per_sample import PerSampleMethods
from shardmr.dataset.reductions import ReductionMethods
from shardmr.formats.kinds import Kind
from shardmr.loader import rank_discovery
from shardmr.loader.torch_dataset import TorchDataset
from shardmr.ops.columns import Definition
from shardmr.plan import subsets
from shardmr.plan.planner import Needs
from shardmr.plan.side_data import looked_up, prepared
from shardmr.plan.stages import explain
from shardmr.run.tasks.options import JobOptions, Options, lists_job_options
from shardmr.sources import tables
from shardmr.sources.base import Pipeline
from shardmr.sources.shards import Shards
from shardmr.storage.catalog import Names

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from shardmr.loader.loader import Loader
    from shardmr.loader.stream.stream import Stream
    from shardmr.run.jobs.handle import Job, Report
    from shardmr.run.jobs.sinks import Sink
    from shardmr.viewing.description import Description
    from shardmr.viewing.grid import Grid


class Dataset(PerSampleMethods, ColumnMethods, AcrossMethods, LoopMethods, ReductionMethods):
    """A lazy, immutable description of samples. Get one from `read` or a `from_` function.

    Methods return new datasets, and nothing runs until you iterate, write or load one. A sample is a dict with
    `__key__`, `__url__` and one entry a field; fields are bytes until they are decoded.
    """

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
        return explain(subsets.attaching(Pipeline(self._source, self._ops)))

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
            storage_options: For `out`. By default the source's, if both have the same origin.
            columns: Columns to compute in the same pass, as `with_columns` takes them. Readers of `out` have them.
        """
        return self.submit(out, **options).result()

    @lists_job_options
    def submit(self, out: Names, **options: Unpack[JobOptions]) -> Job[Dataset]:
        """Start `write` in the background. `job.dataset` can be trained on at once.

        After an op across shards, this returns only when the first half of its exchange is done.
        """
        from shardmr.run.jobs.driver import Driver
        from shardmr.run.jobs.handle import OwnJob

        tasks, as_one_task = self._plan(Needs("write", "shards"))
        driver = Driver(*tasks, out, Options(**options), as_one_task=as_one_task, piece=tasks.source.piece)
        return OwnJob(driver, lambda catalog: Dataset(Shards(catalog)))

    @lists_job_options
    def write_table(self, out: Names, *, format: str | None = None, **options: Unpack[JobOptions]) -> Report[Dataset]:
        """As `write`, with a Parquet or JSON Lines file for each input shard, and a column for each field and for `__key__`.

        Text, numbers, JSON and `npy` arrays are decoded. In Parquet, which needs the `parquet` extra, other files stay bytes.

            dataset.select("txt score emb.npy").write_table("meta/")

        Args:
            format: "parquet", "jsonl", or that with ".gz", ".zst", ".bz2" or ".xz". By default the names in `out` tell, and a
                folder gets Parquet.
        """
        from shardmr.run.jobs.table_sink import table_sink

        return self._write_with(table_sink(out, format, checked := Options(**options)), out, checked)

    @lists_job_options
    def write_tokens(
        self, out: Names, field: str = "ids.npy", *, dtype: Any = None, **options: Unpack[JobOptions]
    ) -> Report[Dataset]:
        """As `write`, with one of Megatron's `.bin` files and its `.idx` for each input shard. Each sample is a document.

        Only the ids in `field` are stored, and nothing is added to them. `dtype` is by default uint16 for arrays of that
        type or of uint8, and otherwise int32.

            shardmr.from_items([{"ids.npy": [5, 17, 0]}]).write_tokens("megatron/")
        """
        from shardmr.run.jobs.token_sink import TokenSink

        if options.get("columns"):
            raise UsageError("A file of tokens has no columns. Leave columns= out, or use write.")
        return self._write_with(TokenSink(field, checked_dtype(dtype)), out, Options(**options))

    def _write_with(self, sink: Sink, out: Names, options: Options) -> Report[Dataset]:
        from shardmr.run.jobs.driver import Driver
        from shardmr.run.jobs.handle import OwnJob

        tasks, as_one_task = self._plan(Needs("write", "shards"))
        driver = Driver(*tasks, out, options, sink, as_one_task, tasks.source.piece)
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
        accumulate: int = 1,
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
            accumulate: How many batches make a step of the optimiser. The global batch is batch_size x ranks x this.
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
        from shardmr.loader.planning import planned_for_loader

        columns = tuple(name for name in (weights, balance, bucket_by, length) if isinstance(name, str))
        allowed = 0 if on_error != "replace" else math.inf if max_failures is None else max_failures
        pipeline = planned_for_loader(
            prepared(self._pipeline()), Needs("loader", "any order", bool(shuffle), allowed, columns)
        )
        pack: Any = next((op for op in pipeline.ops if op.packs), None)
        order = OrderOptions(
            batch_size, shuffle, drop_last, pad_last, weights, balance, bucket_by, length, max_total, pack, accumulate
        )
        named = {Kind.IMAGE: images, Kind.MASK: masks, Kind.BOXES: boxes}
        check_together(named, on_device, collate, on_batch, on_error, max_failures)
        return Loader(
            pipeline, order, builder=BatchBuilder.of(pipeline, named, collate, on_error == "replace"),
            delivery=Delivery(format, device, on_device, [kind for kind in named if named[kind] is not None]),
            seed=seed, workers=workers, rank=rank, world_size=world_size,
            on_batch=on_batch, max_failures=max_failures,
        )  # fmt: skip

    def stream(
        self,
        batch_size: int,
        steps: int | None = None,
        *,
        seed: int = 0,
        workers: Any = None,
        device: Any = None,
        format: Literal["torch", "numpy"] = "torch",
        rank: int | None = None,
        world_size: int | None = None,
        lanes: int | None = None,
        buffer: float | None = None,
        on_device: Sequence[Any] = (),
        images: FieldsOrSlots | None = None,
        masks: FieldsOrSlots | None = None,
        boxes: FieldsOrSlots | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        on_batch: Callable[[Any], Any] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_failures: int | None = None,
    ) -> Stream:
        """Batches for training from one endless, shuffled sequence. It starts at once, with no index, count or pass.

        The sequence is the same for any ranks, workers and batch size, and a state resumes it exactly. Filters, `flat_map`,
        tokenising and packing run on the fly. The arguments that are not listed here are as for `loader`.

            for batch in shardmr.read(urls).filter(is_good).map(crop).stream(256, steps=100_000): ...

        Args:
            batch_size: Samples a batch on this rank.
            steps: How many batches it gives, counting those before a resume. By default it never ends.
            lanes: How many places of each source are read side by side, on all ranks together. 96 by default. The number of
                ranks should divide it.
            buffer: Bytes of input that all ranks together hold for shuffling. 256 MiB by default.
            on_error: "skip" leaves out a sample that fails, or the rest of a damaged shard, and lists it in `stream.failures`.
            max_failures: How many of those there may be. By default any number.
        """
        from shardmr.loader.arguments import check_together
        from shardmr.loader.delivery import Delivery
        from shardmr.loader.stream.stream import Stream

        def counted(name: str, value: Any, least: int = 1) -> Any:
            value = int(value) if isinstance(value, float) and value.is_integer() else value
            return None if value is None else checked_count(name, value, least)

        named = {Kind.IMAGE: images, Kind.MASK: masks, Kind.BOXES: boxes}
        check_together(named, on_device, collate, on_batch, on_error, max_failures, "skip")
        return Stream(
            prepared(looked_up(self._pipeline(), True)), checked_count("batch_size", batch_size),
            steps=counted("steps", steps, 0), seed=seed, lanes=counted("lanes", lanes), buffer=counted("buffer", buffer),
            budget=-1 if on_error == "raise" else math.inf if max_failures is None else max_failures, named=named, collate=collate,
            delivery=Delivery(format, device, on_device, [kind for kind in named if named[kind] is not None]),
            workers=workers, rank=rank, world_size=world_size, on_batch=on_batch,
        )  # fmt: skip

    def to_torch(self, *, rank: int | None = None, world_size: int | None = None) -> TorchDataset:
        """An `IterableDataset` for a stock `DataLoader`, with distinct shards for each rank and worker.

        It allows every op, but has no exact resume, and ranks may get different numbers of samples.
        """
        rank_discovery.check(rank, world_size)
        return TorchDataset(*prepared(self._pipeline()), (rank, world_size))
