"""One codec for each extension: the kind of value that a field holds, and how to decode and encode it."""

import functools
import importlib
import io
import json
import operator
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from shardmr.common.errors import FieldError, ShardmrError, UsageError, with_cause
from shardmr.common.settings import limits, past_limit
from shardmr.formats import cells, compression
from shardmr.formats.entries import Entries
from shardmr.formats.kinds import ARRAY, IMAGE, Kind, Tag, alias, is_array, tag_of, tagged
from shardmr.formats.names import MASK_NAME, is_meta
from shardmr.formats.table_values import Nested, in_json

DECODERS: dict[str, tuple[str, str]] = {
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

IMAGE_FORMATS = {
    name: pillows_name
    for pillows_name, names in {
        "JPEG": "jpg jpeg jpe jfif mpo", "PNG": "png apng", "WEBP": "webp", "PPM": "ppm pgm pbm pnm pfm",
        "TIFF": "tif tiff", "BMP": "bmp", "GIF": "gif", "AVIF": "avif avifs", "JPEG2000": "jp2 j2k j2c jpc jpf jpx",
        "QOI": "qoi", "SGI": "sgi", "DDS": "dds", "ICO": "ico", "PCX": "pcx", "DIB": "dib", "TGA": "tga",
    }.items()
    for name in names.split()
}  # fmt: skip
"""Each image extension, with Pillow's name for its format. Those that Pillow tells by the weakest signs come last."""


AUDIO_EXTENSIONS = ("wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "aif", "aiff")
VIDEO_EXTENSIONS = ("mp4", "m4v", "mov", "mkv", "webm", "avi")
"""`decode` leaves both as bytes, for the ops of `shardmr.audio` and `shardmr.video`."""


class Codec(NamedTuple):
    kind: Kind
    decode: Callable[[bytes, str, bool], Any]
    """Takes the bytes, the name of the decoder for images, and whether pickles are allowed."""
    encode: Callable[[Any, str, int], bytes]
    """Takes the value, the extension, and the quality for lossy formats."""


_HOLD_ARRAYS = (Kind.ARRAY, Kind.OBJECT)
_UNMEASURED_BYTES = 16 * 2**20  # a larger .gz field is measured before it is kept
_CLASSES = ("cls", "cls2")


@functools.lru_cache(maxsize=4096)
def extension(field: str) -> str:
    """What decides a field's codec: its last part, not counting "gz"."""
    return field.lower().removesuffix(".gz").rpartition(".")[2]


@functools.lru_cache(maxsize=4096)
def codec_of(field: str) -> Codec | None:
    return _CODECS.get(extension(field))


@functools.lru_cache(maxsize=4096)
def kind_of(field: str) -> Kind | None:
    codec = codec_of(field)
    return codec.kind if codec else None


def is_image(field: str) -> bool:
    return kind_of(field) is Kind.IMAGE


@functools.lru_cache(maxsize=4096)
def is_media(field: Any) -> bool:
    return isinstance(field, str) and (is_image(field) or extension(field) in (*AUDIO_EXTENSIONS, *VIDEO_EXTENSIONS))


def holds_entries(field: str, value: Any) -> bool:
    """Whether a value is a list of the field's values. In a field for an image or a text, no list can be anything else."""
    return isinstance(value, Entries) or (type(value) is list and kind_of(field) in (Kind.IMAGE, Kind.TEXT))


@functools.lru_cache(maxsize=4096)
def tag_by_name(field: Any) -> Tag | None:
    """What a field's name says of an array in it. `;` separates alternatives."""
    kinds = set(map(kind_of, field.split(";"))) if isinstance(field, str) else set()
    return IMAGE if Kind.IMAGE in kinds else ARRAY if any(kinds) else None


def is_plain(field: str) -> bool:
    """Whether a field decodes to text, a number or the like."""
    return kind_of(field) in (Kind.TEXT, Kind.INTEGER, Kind.DATA)


def comparable(field: str, value: Any) -> Any:
    """A value as bytes where it has that form, so that a decoded one equals its encoded twin."""
    try:
        return encode(field, value, 90, "")
    except FieldError:
        return value


def find_field(sample: Mapping[str, Any], names: str) -> str:
    """The first of the alternatives in `names`, such as "jpg;png", that a sample has."""
    if type(sample) is not dict and not isinstance(sample, Mapping):
        raise FieldError(f'The sample is a {type(sample).__name__}, not a dict, so it has no field "{names}".')
    for name in names.split(";"):
        if name in sample:
            return name
    present = ", ".join(name for name in sample if not is_meta(name)) or "none"
    error = FieldError(f'The sample has no field "{names}"; its fields are {present}. Name one of those, or filter it.')
    raise with_cause(error, "missing field")


def check_decoder(kind: Any) -> None:
    if not isinstance(kind, str):
        raise UsageError(
            f'decode takes the name of a decoder for images, such as "pil", not {kind!r}. '
            'Give your own decoders by extension, as in decode(codecs={"flac": fn}).'
        )
    if kind not in DECODERS:
        raise UsageError(f"There is no decoder {kind!r}. Use one of: {', '.join(sorted(DECODERS))}.")


def decode(field: str, data: bytes, kind: str, allow_pickle: bool, own: Callable[[bytes], Any] | None = None) -> Any:
    """The Python value of a field, by the user's `own` decoder if there is one. An unknown extension stays bytes."""
    try:
        if field.endswith(".gz"):
            data = gunzip(field, data)
        if own:
            value = own(data)
            return tagged(alias(value), tag_by_name(field) or ARRAY) if is_array(value) else value
        codec = codec_of(field)
        value = codec.decode(data, kind, allow_pickle) if codec else data
        return tagged(value, ARRAY) if codec and codec.kind in _HOLD_ARRAYS and is_array(value) else value
    except Exception as error:
        raise FieldError(f'Field "{field}" cannot be decoded: {_reason(error)}') from error


def decode_stored(field: str, value: Any) -> Any:
    """A value of any form, with what is still bytes in it decoded."""
    if isinstance(value, Entries):
        return Entries(decode_stored(field, entry) for entry in value)
    return decode(field, value, "raw", False) if isinstance(value, bytes) else value


def encode(field: str, value: Any, quality: int, key: str) -> bytes:
    """The bytes of a field. Bytes are kept as they are."""
    return encode_marked(field, value, quality, key).data


def printed_form(field: str, value: Any, key: str) -> bytes:
    """As `encode`, with JSON for a table's value that a shard would store in a binary form."""
    if keeps_type(field) and (
        isinstance(value, Nested) or (is_array(value) and extension(field) not in AUDIO_EXTENSIONS)
    ):
        with suppress(TypeError):
            return json.dumps(value, default=in_json).encode()
    return encode(field, value, 100, key)


def encode_marked(field: str, value: Any, quality: int, key: str) -> cells.Marked:
    """The bytes of a field, with the mark of its type if its extension does not give that."""
    if isinstance(value, bytes | bytearray | memoryview):
        return cells.Marked(bytes(value))
    if holds_entries(field, value):
        return cells.marked_list(None if own is None else encode_marked(field, own, quality, key) for own in value)
    name, codec, mark = extension(field), codec_of(field), None
    try:
        if value is None and name not in ("json", "jsn"):
            raise FieldError("it is None. Leave the field out, or filter the sample.")
        if keeps_type(field) and cells.can_mark(value):
            data, mark = (cells.marked_class if name in _CLASSES else cells.marked)(value)
        elif name == "png" and MASK_NAME.fullmatch(field) and (tag := tag_of(value)) and tag.source and codec:
            data = _module("images").mask_as_stored(value, tag.source) or codec.encode(value, name, quality)
        elif codec:
            data = codec.encode(value, name, quality)
        elif name in AUDIO_EXTENSIONS and is_array(value):
            data = _module("audio").encode(value, name)
        elif is_array(value) and (tag_of(value) or ARRAY).kind is Kind.ARRAY and name not in VIDEO_EXTENSIONS:
            data, mark = _module("arrays").dump_npy(value), cells.NPY
        else:
            raise FieldError(
                f'its extension has no codec for a {type(value).__name__}. Give it bytes, or a name such as "{field}.json", '
                f'"{field}.npy" or "{field}.png".'
            )
    except Exception as error:
        raise FieldError(f'Field "{field}" of sample "{key}" cannot be written: {_reason(error)}') from error
    return cells.Marked(gzipped(data)) if field.endswith(".gz") else cells.Marked(data, mark)


@functools.lru_cache(maxsize=4096)
def plain_encoder(field: str, kind: type) -> Callable[[Any], bytes] | None:
    """For text and arrays in fields of their own kind, what `encode` comes down to."""
    if field.endswith(".gz"):
        return None
    if kind is str and kind_of(field) is Kind.TEXT:
        return str.encode
    is_ndarray = (kind.__module__, kind.__name__) == ("numpy", "ndarray")
    return _module("arrays").dump_npy if is_ndarray and extension(field) == "npy" else None


def gzipped(data: bytes) -> bytes:
    packer = compression.compressor("gzip")
    return packer.compress(data) + packer.flush()


@functools.lru_cache(maxsize=4096)
def keeps_type(field: str) -> bool:
    """Whether a field takes plain values of any type, and stores which."""
    return kind_of(field) in (None, Kind.INTEGER)


BY_MARK = cells.readers(lambda field: not keeps_type(field))


def gunzip(field: str, data: bytes) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        raise FieldError("it is not gzip data. Rename the field.")
    pieces, size = [], 0
    for piece in compression.decompress([data], "gzip", field):
        if (size := size + len(piece)) > limits.decompressed_bytes:
            raise FieldError(f"its decompressed size is {past_limit('decompressed_bytes')}")
        if size <= _UNMEASURED_BYTES:
            pieces.append(piece)
    return (
        b"".join(pieces)
        if size <= _UNMEASURED_BYTES
        else compression.joined(compression.decompress([data], "gzip", field))
    )


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply. Flatten it, or keep it as bytes."
    return str(error) if isinstance(error, ShardmrError) else f"{type(error).__name__}: {error}"


def _dump_text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise FieldError(f"it holds a {type(value).__name__}, not text. Convert it with str, or use a json field.")
    return value.encode()


def _load_msgpack(data: bytes) -> Any:
    import msgpack

    return msgpack.unpackb(data, strict_map_key=False)


def _dump_msgpack(value: Any) -> bytes:
    import msgpack

    return msgpack.packb(value, default=in_json)


def _load_torch(data: bytes, _: str, allow_pickle: bool) -> Any:
    import torch

    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        raise FieldError("it holds more than tensors. If you trust the shard, pass allow_pickle=True.") from error


def _dump_torch(value: Any, *_: object) -> bytes:
    import torch

    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _load_pickle(data: bytes, _: str, allow_pickle: bool) -> Any:
    if not allow_pickle:
        raise FieldError(
            "it is a pickle, which can run any code. If you trust the shard, pass allow_pickle=True; "
            "otherwise leave the field out with only=."
        )
    return pickle.loads(data)


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


def images_module() -> Any:
    """`codecs.images`, which loads NumPy and Pillow."""
    return _module("images")


def _simple(kind: Kind, load: Callable[[bytes], Any], dump: Callable[[Any], bytes]) -> Codec:
    return Codec(kind, lambda data, _, __: load(data), lambda value, _, __: dump(value))


def _of_arrays(name: str) -> Codec:
    return Codec(
        Kind.ARRAY,
        lambda data, _, allow_pickle: getattr(_module("arrays"), f"load_{name}")(data, allow_pickle),
        lambda value, _, __: getattr(_module("arrays"), f"dump_{name}")(value),
    )


_CODECS = {
    name: codec
    for names, codec in {
        "txt text transcript": _simple(Kind.TEXT, lambda data: data.decode("utf-8-sig"), _dump_text),
        "cls cls2 index inx id": _simple(
            Kind.INTEGER,
            lambda data: int(data if data.isdigit() else data.decode("utf-8-sig")),
            lambda value: b"%d" % operator.index(value),
        ),
        "json jsn": _simple(Kind.DATA, json.loads, lambda value: json.dumps(value, default=in_json).encode()),
        "mp msg msgpack": _simple(Kind.DATA, _load_msgpack, _dump_msgpack),
        "npy": _of_arrays("npy"),
        "npz": _of_arrays("npz"),
        "ten tb": _of_arrays("ten"),
        "pth": Codec(Kind.OBJECT, _load_torch, _dump_torch),
        "pyd pkl pickle": Codec(Kind.OBJECT, _load_pickle, lambda value, _, __: pickle.dumps(value, protocol=4)),
        " ".join(IMAGE_FORMATS): Codec(
            Kind.IMAGE,
            lambda data, decoder, _: images_module().decode_image(data, *DECODERS[decoder]),
            lambda value, name, quality: images_module().encode_image(value, name, quality),
        ),
    }.items()
    for name in names.split()
}
