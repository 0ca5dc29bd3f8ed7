"""From packed rows to what variable-length attention takes."""

from typing import Any

import numpy as np

from shardmr.common.errors import UsageError
from shardmr.formats.kinds import is_tensor


def cumulative_lengths(segments: Any) -> Any:
    """Where each sample starts in a batch of packed rows that are laid end to end, and where the last one ends.

    This is the `cu_seqlens` of variable-length attention, as int32 of the same kind and on the same device as `segments`.
    A row's padding counts as a sequence of its own, so that every item is in one.

        shardmr.cumulative_lengths([[1, 1, 2, 0], [1, 1, 1, 1]])  # 0, 2, 3, 4, 8
    """
    rows = np.asarray(segments.cpu() if is_tensor(segments) else segments)
    if rows.ndim not in (1, 2) or rows.dtype.kind not in "iu" or rows.size >= 2**31:
        raise UsageError(
            'cumulative_lengths takes the "segments.npy" of a row or a batch: whole numbers, fewer than 2**31. It got '
            f"{rows.dtype} of the shape {rows.shape}. A stored row needs decode() first."
        )
    is_start = np.ones(rows.shape, bool)
    is_start[..., 1:] = rows[..., 1:] != rows[..., :-1]
    found = np.append(np.flatnonzero(is_start), rows.size).astype(np.int32)
    if is_tensor(segments):
        import torch

        return torch.from_numpy(found).to(segments.device)
    return found
