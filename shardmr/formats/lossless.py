"""Stores any plain value as a sample of bytes, and restores it exactly, without pickle. See docs/formats.md."""

import io
import json
from collections.abc import Mapping
from typing import Any

from shardmr.common.errors import FieldError
from shardmr.formats import codecs
from shardmr.formats.entries import Entries
from shardmr.formats.kinds import Kind, Tag, list_tags, restore_tags
from shardmr.formats.names import is_meta
from shardmr.formats.table_values import NAME_OF, Nested
from shardmr.formats.tar.writer import pack

FORMAT = 5
NOTE = "shardmr.json"

_WIDENED = ".float32.npy"
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "entries": Entries}


def to_sample(value: Any, spare_key: str) -> dict[str, Any]:
    is_sample = type(value) is dict and _is_writable(value.get("__key__"), [*value])
    if is_sample and "__url__" in value and NOTE not in value and len(value) > 2:
        names = value.keys() - {"__key__", "__url__"}
        if all(type(value[name]) is bytes and not is_meta(name) and name == name.lower() for name in names):
            return value
    fields: dict[str, Any] = {}
    note = {"format": 1, "value": _described(value, "value", fields)}
    # Format 2 adds what the names do not tell.
    kinds = [
        [
            path,
            tag.kind and tag.kind.name,
            tag.view,
            tag.palette and tag.palette.hex(),
            tag.made_from,
            *([tag.rate, tag.stored_bits] if tag.stored_bits else [tag.rate] if tag.rate else []),
        ]
        for path, tag in list_tags(value)
        if (not path or tag != codecs.tag_by_name(path[-1])) and all(type(step) in (str, int) for step in path)
    ]
    if kinds or any(name.endswith(_WIDENED) or type(data) is not bytes for name, data in fields.items()):
        formats = (4 if own[6:] else 3 if own[1] in ("AUDIO", "VIDEO") else 2 for own in kinds)
        note |= {"format": max(formats, default=2), "kinds": kinds}
    if '["entries", [' in json.dumps(note["value"]):
        note["format"] = 5
    return {"__key__": value["__key__"] if is_sample else spare_key, **fields, NOTE: json.dumps(note).encode()}


def from_sample(sample: Mapping[str, Any]) -> Any:
    if NOTE not in sample:
        return sample
    note = json.loads(sample[NOTE])
    if note["format"] > FORMAT:
        raise FieldError(f"The cache has format {note['format']}, from a newer shardmr. Upgrade shardmr to read it.")
    tags = [
        (
            path,
            Tag(
                kind and Kind[kind],
                view,
                palette and bytes.fromhex(palette),
                made_from=made_from,
                **dict(zip(("rate", "stored_bits"), more, strict=False)),
            ),
        )
        for path, kind, view, palette, made_from, *more in note.get("kinds", ())
    ]
    return restore_tags(_rebuilt(note["value"], sample), tags)


def _is_writable(key: Any, names: list[Any]) -> bool:
    try:
        pack({"__key__": key, **{name: b"" for name in names if name != "__key__"}, NOTE: b""})
    except FieldError:
        return False
    return True


def _described(value: Any, name: Any, fields: dict[str, Any]) -> list[Any]:
    """The value's kind, and the value itself, its parts, or the field that it went to."""

    def stored(kind: str, extension: str, data: Any) -> list[Any]:
        field = name.lower() if isinstance(name, str) and name.replace(".", "").replace("_", "").isalnum() else "value"
        field += f".{extension}" * (bool(extension) and not field.endswith(extension))
        while field in fields or field == NOTE or is_meta(field):
            field = f"{len(fields)}.{field}"
        fields[field] = data
        return [kind, field]

    named = codecs.extension(name) if isinstance(name, str) and not name.endswith(".gz") else ""
    module = type(value).__module__.partition(".")[0]
    if isinstance(value, bytes):
        return stored("bytes", "", value)
    if type(value) in NAME_OF or isinstance(value, Nested):
        return stored("cell", "cell", value)
    if named in ("txt", "text", "cls") and type(value) is (int if named == "cls" else str):
        return stored(type(value).__name__, "", str(value).encode("utf-8", "surrogatepass"))
    if module in ("numpy", "torch") and hasattr(value, "shape"):
        is_array = hasattr(value, "__len__") and not hasattr(value, "index")
        kind = "tensor" if module == "torch" else "array" if is_array else "scalar"
        if str(value.dtype).startswith(("torch.bfloat", "torch.float8")):
            return stored(str(value.dtype), _WIDENED[1:], codecs.encode("npy", value, 100, str(name)))
        return stored(kind, "npy", codecs.encode("npy", value, 100, str(name)))
    if module == "PIL":
        form = "PNG" if value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF"
        value.save(buffer := io.BytesIO(), form, **({"compress_level": 1} if form == "PNG" else {}))
        return stored("pil", form.lower(), buffer.getvalue())
    if value is None or isinstance(value, str | int | float):
        return ["plain", value]
    if isinstance(value, Mapping):
        described = [
            "dict",
            [[_described(key, None, fields), _described(part, key, fields)] for key, part in value.items()],
        ]
    elif isinstance(value, list | tuple):
        kind = "entries" if isinstance(value, Entries) else "list" if isinstance(value, list) else "tuple"
        described = [kind, [_described(part, name, fields) for part in value]]
    else:
        raise FieldError(
            f"A {type(value).__name__} cannot be cached at a path. Map it to bytes, text, numbers, arrays, tensors or "
            "images, in dicts, lists and tuples; or use cache() in memory."
        )
    if named == "json" and _survives_json(value):
        return stored("json", "", json.dumps(value).encode())
    return described


def _survives_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _survives_json(part) for key, part in value.items())
    return (
        all(map(_survives_json, value)) if type(value) is list else type(value) in (str, int, float, bool, type(None))
    )


def _rebuilt(description: list[Any], sample: Mapping[str, Any]) -> Any:
    kind, content = description
    if kind == "plain":
        return content
    if kind == "dict":
        return {_rebuilt(key, sample): _rebuilt(part, sample) for key, part in content}
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_rebuilt(part, sample) for part in content)
    data = sample[content]
    if kind in ("array", "scalar", "tensor") or kind.startswith("torch."):
        array = codecs.decode("npy", data, "raw", False).view()  # a view has no tag
        if kind not in ("array", "scalar"):
            import torch

            return torch.from_numpy(array).to(None if kind == "tensor" else getattr(torch, kind[6:]))
        return array[()] if kind == "scalar" else array
    if kind == "pil":
        from shardmr.formats.codecs.images import open_image

        return open_image(data)
    if kind == "str":
        return data.decode("utf-8", "surrogatepass")
    return data if kind in ("bytes", "cell") else json.loads(data)
