"""Errors that name the way out, for calls written for webdataset or for PyTorch's DataLoader."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from shardmr.common.errors import UnknownLengthError, UsageError

F = TypeVar("F", bound=Callable[..., Any])

_FAILURES = "To go on past bad samples, use write(out, max_failures=n), which keeps them."
_EPOCHS = "Use .loader(batch_size), which shuffles, divides the samples among ranks and gives whole epochs."
_KEYWORDS = {
    "handler": _FAILURES,
    "verbose": "Leave it out: nothing is printed. ShardWriter(post=print) prints each finished shard.",
    "encoder": "Leave it out: fields are encoded by their extensions, and bytes are written as they are.",
    "compress": "The name decides that: end it in .tar.gz, .tar.zst, .tar.bz2 or .tar.xz.",
    "keep_meta": "Leave it out: entries such as __url__ are never written.",
    "keep": 'To drop the other fields, follow rename with select("new names").',
    "partial": "Leave it out: fields that are not bytes are left alone.",
    "pre": "Give your own decoders by extension, with codecs=.",
    "post": "Give your own decoders by extension, with codecs=.",
    **dict.fromkeys(("shardshuffle", "resampled", "nodesplitter", "workersplitter", "detshuffle"), _EPOCHS),
}
METHODS = {
    "batched": 'Use .batch(n, format="torch") for NCHW tensors, or .loader(n). A plain .batch(n) gives NHWC arrays.',
    "unbatched": "Use .unbatch().",
    "slice": "Use .skip(n) and .take(n).",
    "map_dict": 'Use .map(lambda sample: {**sample, "jpg": f(sample["jpg"])}).',
    "rename_keys": 'Use .rename(new="old").',
    "compose": "Use .map, .filter, .flat_map or .map_batches.",
    **dict.fromkeys(("with_epoch", "with_length"), _EPOCHS),
}


class UnknownKeywordError(UsageError, TypeError):
    """An argument of another library's function."""


class NoLengthError(UnknownLengthError, AttributeError):
    """As an `AttributeError`, it keeps `hasattr(dataset, "__len__")` false."""


def explains_keywords(fn: F) -> F:
    """Refuse webdataset's keywords with what to do instead. To `rename`, one with a text value is a field's name."""
    own = inspect.signature(fn).parameters

    @functools.wraps(fn)
    def call(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords.keys() & _KEYWORDS.keys() - own.keys():
            if "new_from_old" not in own or not isinstance(keywords[name], str):
                raise UnknownKeywordError(
                    f"{fn.__qualname__.removesuffix('.__init__')} has no {name}=. {_KEYWORDS[name]}"
                )
        return fn(*arguments, **keywords)

    return call  # type: ignore[return-value]
