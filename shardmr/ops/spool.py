"""Samples held in memory, which move to a temporary file when they grow large."""

import pickle
from collections.abc import Sequence
from typing import Any

from shardmr.common.errors import FieldError, nested_error
from shardmr.formats.kinds import list_tags, restore_tags
from shardmr.storage.blobs import Blobs


def freeze(value: Any) -> bytes:
    """Any value, exactly. Bytes are not re-encoded, and decoded values are not encoded. Tags follow the pickle."""
    try:
        data = pickle.dumps(value, 5)
    except RecursionError:
        raise nested_error(value) from None
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle

        try:
            data = cloudpickle.dumps(value, 5)
        except Exception as error:
            raise FieldError(f"A sample cannot be kept for later, since it cannot be pickled: {error}.") from error
    tags = list_tags(value)
    return b"%b%b%020d" % (data, pickle.dumps(tags, 5), len(data)) if tags else data


def without_tags(frozen: bytes) -> bytes:
    return frozen if frozen.endswith(pickle.STOP) else frozen[: int(frozen[-20:])]


def thaw(frozen: bytes) -> Any:
    value = pickle.loads(frozen)
    return value if frozen.endswith(pickle.STOP) else restore_tags(value, pickle.loads(frozen[int(frozen[-20:]) :]))


class Spool(Sequence[Any]):
    """Each access gives a fresh copy, so that changing a sample does not change the spool."""

    def __init__(self, memory: float) -> None:
        self.blobs = Blobs(memory)

    def __len__(self) -> int:
        return len(self.blobs)

    def __getitem__(self, at: Any) -> Any:
        chosen = range(len(self))[at]
        return [self[number] for number in chosen] if isinstance(chosen, range) else thaw(self.blobs[chosen])
