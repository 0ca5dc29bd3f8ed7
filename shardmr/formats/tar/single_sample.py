"""Parses the bytes of one sample, as a loader reads them from the middle of a shard."""

from collections.abc import Callable
from typing import Any

from shardmr import native
from shardmr.common.settings import limits
from shardmr.formats.codecs.registry import BY_MARK
from shardmr.formats.names import is_meta
from shardmr.formats.tar.grouping import stream_samples
from shardmr.formats.tar.reader import Memo, Scanner, plain_field


class SampleParser:
    def __init__(self, is_used: Callable[[str], bool] | None = None) -> None:
        """Fields for which `is_used` is false are left out."""
        self._is_used = is_used
        self._fields = Memo(
            lambda rest: (
                field if (field := plain_field(rest)) and (not is_used or is_meta(field) or is_used(field)) else None
            )
        )

    def __call__(self, data: bytes, label: str) -> dict[str, Any]:
        """Raises `ShardError` or `ValueError` if the bytes are not exactly one sample."""
        if native.tar and (found := native.tar.parse_sample(data, label, self._fields, BY_MARK, limits.member_bytes)):
            return found
        pieces = [b"", data]
        scanner = Scanner(lambda size: pieces.pop() if pieces else b"", label, fragment=True)
        (sample,) = stream_samples(scanner, label, once=False)
        is_used = self._is_used
        return {name: sample[name] for name in sample if is_meta(name) or is_used(name)} if is_used else sample
