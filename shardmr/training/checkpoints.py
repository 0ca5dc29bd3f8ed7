"""One file that holds a training run's whole state, replaced atomically."""

import io
import pickle
import random
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shardmr.common.errors import MissingError, ShardmrError, UsageError
from shardmr.storage.backends.retry import retrying
from shardmr.storage.commits import scratch_of
from shardmr.storage.job_files import Folder
from shardmr.storage.location import Location, PendingFile

FORMAT = 2
NAME = "checkpoint.pt"


class _Sink(io.RawIOBase):
    """torch.save hides its file's errors behind one of its own, so they are kept here."""

    def __init__(self, file: PendingFile) -> None:
        self._file = file
        self.error: ShardmrError | None = None

    def write(self, data: Any) -> int:
        try:
            if self.error is None:
                self._file.write(bytes(data))
        except ShardmrError as error:
            self.error = error
        return len(data)


def save(folder: Location, content: Mapping[str, Any]) -> None:
    def attempt() -> None:
        with (folder / NAME).create(scratch_of(folder)) as file:
            torch.save({"format": FORMAT, **content}, sink := _Sink(file))  # type: ignore[arg-type]
            if sink.error:
                raise sink.error
            file.publish()

    retrying(attempt)


def load(folder: Location) -> dict[str, Any] | None:
    file = folder / NAME
    try:
        stat = file.stat()
    except MissingError:
        return None
    source = file.url if file.is_local else io.BytesIO(b"".join(file.chunks(stat=stat)))
    try:
        content = torch.load(source, map_location="cpu", weights_only=True)
        is_newer = content["format"] > FORMAT
    except Exception as error:
        raise ShardmrError(
            f"{file} is not a checkpoint that shardmr can load: {error} Move it away to start over."
        ) from error
    if is_newer:
        raise ShardmrError(f"{file} has format {content['format']}, from a newer shardmr. Upgrade shardmr to load it.")
    return content


def sweep(folder: Location) -> None:
    Folder(folder).sweep({NAME}, [NAME])


def check_loadable(name: str, value: Any) -> None:
    """Refuse now what could not be loaded later: a checkpoint is read without running code."""
    try:
        torch.save(_without_tensors(value), buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        raise UsageError(
            f"{name} cannot go in a checkpoint. It, or its state_dict, must hold only tensors, Python numbers and text "
            "in plain containers; convert NumPy values with tolist()."
        ) from None


def _without_tensors(value: Any) -> Any:
    if type(value) in (dict, OrderedDict):
        return {name: _without_tensors(inner) for name, inner in value.items()}
    if type(value) in (list, tuple):
        return [_without_tensors(inner) for inner in value]
    return None if isinstance(value, torch.Tensor) else value


def generator_states(device: torch.device) -> dict[str, Any]:
    kind, words, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(words).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_generator_states(states: Mapping[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if device.type == "cuda" and states["cuda"] is not None:
        torch.cuda.set_rng_state(states["cuda"], device)
