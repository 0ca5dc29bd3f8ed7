"""A feed as the `dataset` and the `batch_sampler` of a `DataLoader`.

Lightning names the epoch to the sampler, and Accelerate's `skip_first_batches` builds a `DataLoader` of the two.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from shardmr.common.errors import UnknownLengthError
from shardmr.loader.frameworks import for_lightning


class Steps:
    def __init__(self, feed: Any) -> None:
        self.sampler, self._feed = self, feed

    def set_epoch(self, epoch: int) -> None:
        if trainer := for_lightning.calling_trainer():
            for_lightning.begin_epoch(self._feed, trainer, epoch)
        elif self._feed._has_epochs:
            self._feed.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._feed)

    def __iter__(self) -> Iterator[list[int]]:
        for step in count():
            with suppress(*[UnknownLengthError] * (not self._feed._has_epochs)):
                if step >= len(self._feed):  # which may have gone on to the next epoch meanwhile
                    break
            yield [step]
        self._feed._interrupt()
        self._feed._was_left = self._feed.step > 0


class Batches:
    def __init__(self, feed: Any) -> None:
        self._feed, self._rest = feed, iter(())

    def __len__(self) -> int:
        """The number of samples in an epoch, on all ranks."""
        return self._feed._samples_in_all()

    def __getitem__(self, step: int) -> Any:
        if step != self._feed.step or (batch := next(self._rest, self)) is self:
            self._rest = self._feed._from_step(step)
            batch = next(self._rest)
        return batch
