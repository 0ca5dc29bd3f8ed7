"""Field values to bytes and back, by the field's extension. Heavy libraries load on first use."""

import io
import json
import operator
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from shardmr.errors import FieldError, ShardmrError, UsageError
from shardmr.formats import compression
from shardmr.formats.names import is_meta
from shardmr.settings import limits, past_limit

IMAGE_EXTENSIONS = frozenset({"jpg", "jpeg", "png", "webp", "ppm", "pgm", "tif", "tiff", "bmp", "gif", "avif"})

IMAGE_KINDS: dict[str, tuple[str, str]] = {
    "raw": ("uint8", "raw"),
    "pil": ("pil", "RGB"),
    "torch": ("torch float", "RGB"),
    **{
        name.format(mode.lower()): (form, mode)
        for name, form in {
            "{}8": "uint8", "{}": "float", "torch{}8": "torch uint8", "torch{}": "torch float", "pil{}": "pil"
        }.items()
        for mode in ("L", "RGB", "RGBA")
    },
}  # fmt: skip
"""Each decoder's name, with the form and the mode of the images that it gives."""


def extension(field: str) -> str:
    """What decides a field's codec: its last part, not counting "gz"."""
    return field.lower().removesuffix(".gz").rpartition(".")[2]


def is_image(field: str) -> bool:
    return extension(field) in IMAGE_EXTENSIONS


def is_pickled(field: str) -> bool:
    return extension(field) in (*_PICKLES, "pth")


def is_plain(field: str) -> bool:
    """Whether a field decodes to text, a number or the like."""
    return extension(field) in _CODECS and not is_pickled(field) and extension(field) not in ("npy", "npz", "ten", "tb")


def comparable(field: str, value: Any) -> Any:
    """A value as bytes where it has that form, so that a decoded one equals its encoded twin."""
    try:
        return encode(field, value, 90, "")
    except FieldError:
        return value


class _Cell:
    """A value from a table. Under a name without a codec, it is written as JSON text."""


class _IntCell(_Cell, int): ...


class _FloatCell(_Cell, float): ...


class _ListCell(_Cell, list[Any]): ...


class _DictCell(_Cell, dict[str, Any]): ...


class _BoolCell(_Cell, int):
    def __repr__(self) -> str:
        return repr(bool(self))


_CELLS: dict[type, type] = {int: _IntCell, float: _FloatCell, list: _ListCell, dict: _DictCell, bool: _BoolCell}


def writable(cell: Any) -> Any:
    """A table's value, equal to itself, in a form that can be written under any name. Dates become text."""
    if isinstance(cell, str | bytes):
        return cell
    return _CELLS[type(cell)](cell) if type(cell) in _CELLS else getattr(cell, "isoformat", cell.__str__)()


def has_codec(field: str) -> bool:
    return extension(field) in _CODECS or is_image(field)


def find_field(sample: Mapping[str, Any], names: str) -> str:
    """The first of the alternatives in `names`, such as "jpg;png", that a sample has."""
    if not isinstance(sample, Mapping):
        raise FieldError(f'The sample is a {type(sample).__name__}, not a dict, so it has no field "{names}".')
    for name in names.split(";"):
        if name in sample:
            return name
    present = ", ".join(name for name in sample if not is_meta(name)) or "none"
    raise FieldError(f'The sample has no field "{names}"; its fields are {present}. Name one of those, or filter it.')


def check_kind(kind: str) -> None:
    if kind not in IMAGE_KINDS:
        raise UsageError(f"There is no decoder {kind!r}. Use one of: {', '.join(sorted(IMAGE_KINDS))}.")


def decode(field: str, data: bytes, kind: str, allow_pickle: bool) -> Any:
    """The Python value of a field. An unknown extension stays bytes."""
    name = extension(field)
    try:
        if field.endswith(".gz"):
            data = gunzip(field, data)
        if name in IMAGE_EXTENSIONS:
            from shardmr.formats.codecs.images import decode_image

            return decode_image(data, *IMAGE_KINDS[kind])
        if name == "pth":
            return _load_torch(data, allow_pickle)
        if name in _PICKLES and not allow_pickle:
            raise FieldError(
                "it is a pickle, which can run any code. If you trust the shard, pass allow_pickle=True; "
                "otherwise leave the field out with only=."
            )
        return _CODECS[name][0](data) if name in _CODECS else data
    except Exception as error:
        raise FieldError(f'Field "{field}" cannot be decoded: {_reason(error)}') from error


def encode(field: str, value: Any, quality: int, key: str) -> bytes:
    """The bytes of a field. Bytes are kept as they are."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    name = extension(field)
    try:
        if value is None and name not in ("json", "jsn"):
            raise FieldError("it is None. Leave the field out, or filter the sample.")
        if name in IMAGE_EXTENSIONS:
            from shardmr.formats.codecs.images import encode_image

            data = encode_image(value, name, quality)
        elif isinstance(value, _Cell) and (name not in _CODECS or _CODECS[name][1] in (_dump_text, _dump_int)):
            data = json.dumps(bool(value) if isinstance(value, _BoolCell) else value, default=str).encode()
        elif name in _CODECS:
            data = _CODECS[name][1](value)
        elif isinstance(value, str):
            data = value.encode()
        else:
            raise FieldError(
                f'its extension has no codec for a {type(value).__name__}. Give it bytes, or a name such as "{field}.json", '
                f'"{field}.npy" or "{field}.png".'
            )
    except Exception as error:
        raise FieldError(f'Field "{field}" of sample "{key}" cannot be written: {_reason(error)}') from error
    if field.endswith(".gz"):
        packer = compression.compressor("gzip")
        return packer.compress(data) + packer.flush()
    return data


def gunzip(field: str, data: bytes) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        raise FieldError("it is not gzip data. Rename the field.")
    content = bytearray()
    for piece in compression.decompress([data], "gzip", field):
        content += piece
        if len(content) > limits.decompressed_bytes:
            raise FieldError(f"its decompressed size is {past_limit('decompressed_bytes')}")
    return bytes(content)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, ShardmrError) else f"{type(error).__name__}: {error}"


def _dump_text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise FieldError(f"it holds a {type(value).__name__}, not text. Convert it with str, or use a json field.")
    return value.encode()


def _dump_int(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else b"%d" % operator.index(value)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} has no form in this format")


def _load_msgpack(data: bytes) -> Any:
    import msgpack

    return msgpack.unpackb(data, strict_map_key=False)


def _dump_msgpack(value: Any) -> bytes:
    import msgpack

    return msgpack.packb(value, default=_plain)


def _load_torch(data: bytes, allow_pickle: bool = False) -> Any:
    import torch

    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        raise FieldError("it holds more than tensors. If you trust the shard, pass allow_pickle=True.") from error


def _dump_torch(value: Any) -> bytes:
    import torch

    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _in_arrays(name: str) -> Callable[[Any], Any]:
    def call(value: Any) -> Any:
        from shardmr.formats.codecs import arrays

        return getattr(arrays, name)(value)

    return call


_PICKLES = ("pyd", "pkl", "pickle")
_CODECS: dict[str, tuple[Callable[[bytes], Any], Callable[[Any], bytes]]] = {
    name: (load, dump)  # type: ignore[misc]
    for names, load, dump in [
        (("txt", "text", "transcript"), lambda data: data.decode("utf-8-sig"), _dump_text),
        (("cls", "cls2", "index", "inx", "id"), lambda data: int(data.decode("utf-8-sig")), _dump_int),
        (("json", "jsn"), json.loads, lambda value: json.dumps(value, default=_plain).encode()),
        (("mp", "msg", "msgpack"), _load_msgpack, _dump_msgpack),
        (("npy",), _in_arrays("load_npy"), _in_arrays("dump_npy")),
        (("npz",), _in_arrays("load_npz"), _in_arrays("dump_npz")),
        (("ten", "tb"), _in_arrays("load_ten"), _in_arrays("dump_ten")),
        (("pth",), _load_torch, _dump_torch),
        (_PICKLES, pickle.loads, lambda value: pickle.dumps(value, protocol=4)),
    ]
    for name in names
}
