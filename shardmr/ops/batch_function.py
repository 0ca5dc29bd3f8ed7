"""Calls the function of a `map_batches` on a list of samples, and on fewer at a time if a GPU runs out of memory."""

import copy
import gc
import logging
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from shardmr.common.errors import JobError
from shardmr.formats.codecs.registry import tag_by_name
from shardmr.formats.kinds import is_tensor, keeping_tags, tag_of, tagged
from shardmr.ops.collate import CONVERTERS, BatchWatcher, Collator, deliver, uncollate

# As PyTorch, CuPy, JAX, TensorFlow, cuBLAS, cuDNN and ONNX Runtime say it.
_NO_MEMORY = re.compile("out ?of ?memory|resource_?exhausted|alloc_failed|failed to allocate memory", re.IGNORECASE)
_CALLS_BEFORE_GROWING = 64
_SCALARS = {int, float, bool, str, bytes, type(None)}


class BatchFunction:
    """From samples to those that `fn` makes of their batch. If it keeps their number, they keep their keys.

    A model gets copies, since it may change a batch and then run out of memory. Its results are copied too, since it may
    write the next ones into the same buffer.
    """

    def __init__(self, fn: Callable[[Any], Any], form: str, name: str, is_model: bool, keeps_count: bool) -> None:
        self._fn = fn if form == "list" else keeping_tags(fn, tag_by_name)
        self._form, self._name, self._is_model, self._keeps_count = form, name, is_model, keeps_count
        self._collate, self._watcher = Collator(is_ragged=True), BatchWatcher()
        self._most, self._calls, self._has_warned = sys.maxsize, 0, False

    def batch_of(self, samples: list[Any]) -> Any:
        """What the function gets. Another thread may make it ahead."""
        if self._is_model:
            samples = _copied(samples)
        if self._form == "list":  # copies, since a batch that fails is tried again
            return [sample.copy() if type(sample) is dict else sample for sample in samples]
        return deliver(self._watcher.check(self._collate(samples)), CONVERTERS[self._form])

    def __call__(self, samples: list[Any], batch: Any = None) -> list[Any]:
        if len(samples) <= self._most:
            try:
                return self._results(samples, self.batch_of(samples) if batch is None else batch)
            except Exception as error:
                if not (self._is_model and len(samples) > 1 and is_out_of_memory(error)):
                    raise
            self._shrink(len(samples))  # out here, where the traceback no longer holds the model's tensors
        half = -(-len(samples) // 2)
        return self(samples[:half]) + self(samples[half:])

    def _results(self, samples: list[Any], batch: Any) -> list[Any]:
        results = uncollate(self._fn(batch))
        if self._is_model:
            results, self._calls = _copied(results), self._calls + 1
            if self._calls % _CALLS_BEFORE_GROWING == 0:  # a few large samples should not slow all the rest
                self._most = min(2 * self._most, sys.maxsize)
        if self._keeps_count and _is_reordered(samples, results):
            raise JobError(
                f"{self._name} returned its samples in another order. With across_shards=True it must keep their order, so "
                "that each finds its shard."
            )
        if len(results) == len(samples):
            return [
                {"__key__": sample["__key__"], **result}
                if isinstance(result, dict) and isinstance(sample, Mapping) and "__key__" in sample
                else result
                for sample, result in zip(samples, results, strict=True)
            ]
        if self._keeps_count:
            raise JobError(
                f"{self._name} made {len(results):,} samples of {len(samples):,}. With across_shards=True it must return one "
                "for each, in order, so that each finds its shard. Drop or add samples in a later filter or flat_map."
            )
        return results

    def _shrink(self, size: int) -> None:
        self._most, self._calls = -(-size // 2), 0
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("shardmr").warning(
                "%s ran out of GPU memory on %d samples, and goes on with half. Lower batch_size.", self._name, size
            )
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


def _is_reordered(samples: list[Any], results: list[Any]) -> bool:
    """Whether a result has the key of another sample than the one in its place."""
    given, made = (
        [own.get("__key__") if isinstance(own, Mapping) else None for own in side] for side in (samples, results)
    )
    known = set(map(str, given))
    return len(given) == len(made) and any(
        new is not None and new != old and str(new) in known for old, new in zip(given, made, strict=True)
    )


def is_out_of_memory(error: BaseException) -> bool:
    return bool(_NO_MEMORY.search(f"{type(error).__name__} {error}"))


def _copied(value: Any) -> Any:
    """A copy that shares no array or container with the value, and has nothing on a GPU."""
    if type(value) in _SCALARS:
        return value
    if type(value) is dict:
        return {name: _copied(part) for name, part in value.items()}
    if type(value) is list:
        return value.copy() if _SCALARS.issuperset(map(type, value)) else list(map(_copied, value))
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", tuple)(map(_copied, value))
    if isinstance(value, np.ndarray):
        made: Any = value.copy("A")
    elif is_tensor(value):  # a row would also be pickled with all of its batch
        made = value.detach().to("cpu", copy=True)
    elif isinstance(value, Image.Image):
        made = copy.copy(value)
    else:
        return value
    return tagged(made, tag) if (tag := tag_of(value)) else made
