"""Hugging Face's `Trainer`, for shardmr's datasets, loaders and streams. It needs the "transformers" extra."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from operator import itemgetter
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from shardmr.common.errors import UnknownLengthError, UsageError, needs_extra
from shardmr.dataset import Dataset
from shardmr.loader.base import Feed
from shardmr.loader.batch_builder import without_meta
from shardmr.loader.frameworks import internals
from shardmr.loader.loader import Loader

try:
    import transformers
    from transformers.trainer_callback import ExportableState
except ImportError:
    raise needs_extra("transformers", "shardmr.transformers") from None

__all__ = ["Trainer"]
_FORMAT = 1
_UNSET_BATCH_SIZE, _UNSET_EPOCHS = 8, 3


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, whose `train_dataset` and `eval_dataset` may be a `Dataset`, a `Loader` or a `Stream`.

    Each checkpoint has the position in the data, so `resume_from_checkpoint` replays nothing, on any number of ranks.
    `strict` is as in `load_state_dict`. To combine it with another subclass, name this one first.

        Trainer(model, args, train_dataset=train, eval_dataset=val).train(resume_from_checkpoint=True)
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *others: Any,
        strict: bool = True,
        **options: Any,
    ) -> None:
        is_ours = isinstance(train_dataset, Dataset | Feed)
        if isinstance(train_dataset, Feed):
            _check_collator(train_dataset, data_collator)
            _agree_on_batch_size(args, "train", train_dataset)
        super().__init__(model, args, data_collator, None if is_ours else train_dataset, *others, **options)
        self.train_dataset = train_dataset  # only now, since its length may take a pass over the data
        each = self.args.train_batch_size * self.args.gradient_accumulation_steps
        self._replicas = self.get_total_train_batch_size(self.args) // each
        self._given_collator, self._is_strict = data_collator, strict
        self._feeds: dict[tuple[int, str], tuple[Any, Any]] = {}
        if is_ours:
            self.add_callback(ShardmrPosition())

    def get_train_dataloader(self) -> Any:
        """The batches that are left, as a `DataLoader` that skips without reading."""
        if not isinstance(self.train_dataset, Dataset | Feed):
            return super().get_train_dataloader()
        args, feed = self.args, self._feed_of(self.train_dataset, "train")
        times = args.gradient_accumulation_steps
        if args.auto_find_batch_size:
            raise UsageError("auto_find_batch_size cannot change a loader's batches. Leave it out.")
        if feed._was_left or getattr(feed, "_ended", None):
            feed._rewind()
        length = None
        with suppress(UnknownLengthError):
            length = len(feed)
        if not feed._has_epochs and args.max_steps <= 0 and args.num_train_epochs not in (1, _UNSET_EPOCHS):
            raise UsageError(
                "A stream has no epochs. Leave num_train_epochs out, and give it steps=, or pass max_steps."
            )
        if not feed._has_epochs and length is not None:
            args.max_steps = args.max_steps if args.max_steps > 0 else max(length // times, 1)
            if length < args.max_steps * times:
                raise UsageError(
                    f"max_steps={args.max_steps:,} needs {args.max_steps * times:,} batches, and the stream has "
                    f"steps={length:,}. Leave one of the two out."
                )
        if length is None and args.max_steps <= 0:
            raise UsageError(f"This {feed._word} has no length, so TrainingArguments needs max_steps.")
        length = length if length is not None and feed._has_epochs else args.max_steps * times
        batches: Any = _TrainingBatches(feed, length, self._is_strict)
        return DataLoader(batches, batch_sampler=BatchSampler(range(length), 1, False), collate_fn=itemgetter(0))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Each sample comes once. Where ranks need repeats to stay in step, the metrics leave those out."""
        own = self.eval_dataset
        found = own[eval_dataset] if isinstance(eval_dataset, str) else own if eval_dataset is None else eval_dataset
        if isinstance(found, Dataset | Feed):
            return _EvaluationBatches(self._feed_of(found, "eval"), self.args)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """As for evaluation."""
        if isinstance(test_dataset, Dataset | Feed):
            return self.get_eval_dataloader(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *others: Any, **options: Any) -> Any:
        """Also for `Seq2SeqTrainer`, the metrics get no repeats."""
        if (
            isinstance(dataloader, _EvaluationBatches)
            and getattr(self, "gather_function", None) == self.accelerator.gather
        ):
            self.gather_function = self.accelerator.gather_for_metrics
        return super().evaluation_loop(dataloader, *others, **options)

    def _feed_of(self, data: Any, use: str) -> Any:
        """It is kept, and so are its workers."""
        if (id(data), use) not in self._feeds:
            args = self.args
            if isinstance(data, Feed):
                _check_collator(data, self._given_collator)
                _agree_on_batch_size(args, use, data)
            feed: Any = data if isinstance(data, Feed) else self._loader_of(data, use == "train")
            if feed is not data and use == "train" and args.world_size > 1 and not args.dataloader_drop_last:
                with suppress(UnknownLengthError):  # without repeats, these ranks would not all have a last batch
                    if args.train_batch_size == 1 or len(feed) <= args.gradient_accumulation_steps:
                        feed = self._loader_of(data, True, pads=True)
            if (
                use == "train"
                and isinstance(feed, Loader)
                and feed._options.accumulate not in (1, args.gradient_accumulation_steps)
            ):
                raise UsageError(
                    f"The loader has accumulate={feed._options.accumulate}, and gradient_accumulation_steps is "
                    f"{args.gradient_accumulation_steps}. Make them agree."
                )
            if use == "train" and feed._rank[1] != self._replicas:
                raise UsageError(
                    f"The model has {self._replicas} replicas, and the {feed._word} serves "
                    f"{feed._rank[1]} ranks. Pass a {feed._word} with the rank= and world_size= of data parallelism."
                )
            if use == "eval" and isinstance(feed, Loader) and not args.dataloader_drop_last:
                feed = feed._for_evaluation()
            self._feeds[id(data), use] = data, feed
        return self._feeds[id(data), use][1]

    def _loader_of(self, dataset: Dataset, trains: bool, pads: bool = False) -> Loader:
        args = self.args
        order = "group_by_length" if getattr(args, "group_by_length", False) else "random"
        order = getattr(args, "train_sampling_strategy", order) if trains else "sequential"
        if order not in ("random", "sequential"):
            raise UsageError(f'For the order "{order}", pass a loader, as in dataset.loader(8, length="input_ids").')
        return dataset.loader(
            args.train_batch_size if trains else args.eval_batch_size,
            shuffle=order == "random",
            seed=args.seed if args.data_seed is None else args.data_seed,
            accumulate=args.gradient_accumulation_steps if trains else 1,
            workers=args.dataloader_num_workers,
            drop_last=args.dataloader_drop_last,
            pad_last=pads and not args.dataloader_drop_last,
            device=args.device if args.device.type == "cuda" else None,
            collate=_Collator(internals.collator_of(self)),
        )


def _check_collator(feed: Feed, collator: Any) -> None:
    if collator is not None and collator is not feed._builder.collate:
        raise UsageError(f"A {feed._word} makes its own batches. Give it the data_collator too, as collate=.")


def _agree_on_batch_size(args: Any, use: str, feed: Feed) -> None:
    name = f"per_device_{use}_batch_size"
    if args is None or feed._batch_size in (None, getattr(args, f"{use}_batch_size")):
        return
    if getattr(args, name) != _UNSET_BATCH_SIZE:
        raise UsageError(
            f"{name}={getattr(args, name)}, and the {feed._word}'s is {feed._batch_size}. Leave {name} out."
        )
    setattr(args, name, max((feed._batch_size or 0) // max(args.n_gpu, 1), 1))


class _Collator:
    def __init__(self, collator: Any) -> None:
        self._collator = collator

    def __call__(self, samples: list[Any]) -> Any:
        return self._collator(list(map(without_meta, samples)))


class _TrainingBatches:
    """Whatever is asked for, it gives the next batch: the position comes from the checkpoint, and not from a count.

    Trainer takes every epoch to be as long as the first. Where a loader's are not, nothing is lost or repeated at their ends.
    """

    def __init__(self, feed: Any, length: int, is_strict: bool) -> None:
        self.feed, self.is_strict, self._length = feed, is_strict, length
        self._rest: Iterator[Any] = iter(())

    def __len__(self) -> int:
        """In samples."""
        with suppress(UnknownLengthError):
            if self.feed._has_epochs:
                return self.feed._samples_in_all()
        return self._length * (self.feed._batch_size or 1) * self.feed._rank[1]

    def __getitem__(self, _: int) -> Any:
        for _ in range(3):  # a loaded position may be at the end of its epoch
            for batch in self._rest:
                return without_meta(batch)
            self._rest = iter(self.feed)
        raise UsageError(f"{self.feed} has ended before max_steps. Leave steps= out.")


class _EvaluationBatches:
    def __init__(self, feed: Any, args: Any) -> None:
        self._feed, self.dataset, self._length = feed, feed.dataset, len(feed)
        self.batch_size = args.eval_batch_size

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        feed = self._feed
        feed._rewind()
        for batch in feed:
            # Trainer repeats a batch's loss for a full batch, and then keeps as many as count.
            is_padded = feed._has_epochs and feed._is_padded
            real = feed.valid if feed._has_epochs and feed._rank[1] == 1 and feed._batch_size else 0
            with nullcontext() if is_padded else internals.accelerate_step(feed.step == self._length, real):
                yield without_meta(batch)


class ShardmrPosition(transformers.TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the position in each checkpoint's `trainer_state.json`, under this class's name."""

    _feed: Any = None

    def state(self) -> dict[str, Any]:
        if isinstance(self._feed, Loader):
            self._feed._leave_ended_epoch()
        return {"args": {}, "attributes": {}, "format": _FORMAT, "position": self._feed and self._feed.state_dict()}

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        batches, saved = train_dataloader.dataset, state.stateful_callbacks.setdefault(type(self).__name__, {})
        self._feed = batches.feed
        if not state.global_step or args.ignore_data_skip:
            return
        if not saved.get("position") or saved["format"] > _FORMAT:
            raise UsageError(
                "This checkpoint has no position in the data that this shardmr can read. To start the data anew, pass "
                "ignore_data_skip=True."
            )
        self._feed.load_state_dict(saved["position"], batches.is_strict)
