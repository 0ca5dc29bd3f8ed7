"""The items of a PyTorch dataset as samples. Nothing here imports torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from shardmr.common.errors import FieldError
from shardmr.formats import codecs
from shardmr.formats.names import is_meta, numbered_key


@dataclass(frozen=True, repr=False)
class TorchItems:
    """As an op it fetches an item by its number, so that the dataset travels once and is read in the pool."""

    dataset: Any
    fields: tuple[str, ...] | None

    def __repr__(self) -> str:
        return f"items of {type(self.dataset).__name__}"

    def __call__(self, number: int) -> dict[str, Any]:
        return {"__key__": numbered_key(number), **self._named(self.dataset[number])}

    def iterate(self) -> Iterator[dict[str, Any]]:
        return map(self._named, self.dataset)

    def _named(self, item: Any) -> dict[str, Any]:
        if isinstance(item, Mapping):
            # A name such as "label" gets an extension, which writing needs.
            return {
                name
                if is_meta(name) or codecs.codec_of(name) or isinstance(value, bytes)
                else f"{name}.{_extension(value)}": value
                for name, value in item.items()
            }
        values = list(item) if isinstance(item, tuple | list) else [item]
        if self.fields is None:
            names = [_extension(value) for value in values]
            return {f"{at}.{name}" if name in names[:at] else name: values[at] for at, name in enumerate(names)}
        if len(values) != len(self.fields):
            raise FieldError(f"An item has {len(values)} values, but fields= names {len(self.fields)}. Name each one.")
        return dict(zip(self.fields, values, strict=True))


def _extension(value: Any) -> str:
    if hasattr(value, "getbands"):
        return "png"
    if isinstance(value, Integral) or (getattr(value, "ndim", None) == 0 and "int" in str(value.dtype)):
        return "cls"
    if hasattr(value, "shape"):
        return "npy"
    return "txt" if isinstance(value, str) else "bin" if isinstance(value, bytes) else "json"
