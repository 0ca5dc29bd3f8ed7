"""Tells a file from the page that many servers send in its place, and call a success."""

import re

from shardmr.common.errors import FieldError, with_cause
from shardmr.formats import codecs

_OTHER_BINARY = "flv wmv wma mpg mpeg ts 3gp ogv amr heic heif jxl npy npz zip tar gz parquet safetensors glb docx"
_BINARY = {*codecs.AUDIO_EXTENSIONS, *codecs.VIDEO_EXTENSIONS, *_OTHER_BINARY.split()}
_NOT_TEXT = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]")
_WIDE_TEXT = re.compile(rb"(\xff\xfe|\xfe\xff)?\0{0,3}([\t\n\r -~]\0{1,3}){8}")
_PICTURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP", re.DOTALL)


def check_content(field: str, data: bytes) -> None:
    extension = "gz" if field.endswith(".gz") else codecs.extension(field)
    if extension != "gz" and codecs.is_image(field):
        from shardmr.formats.codecs import images, jpeg

        try:
            jpeg.probe(data) or images.open_header(data)
        except (OSError, ValueError, SyntaxError) as error:
            raise with_cause(FieldError(f"it is not an image: {error}."), "not an image") from None
    elif _is_another_kind(extension, data):
        words = f"it is no {extension} file; its {len(data):,} bytes start with {data[:24]!r}."
        raise with_cause(FieldError(words), f"not {extension}")


def _is_another_kind(extension: str, data: bytes) -> bool:
    """In place of a binary file comes text in any encoding, nothing, or a picture that says "not found"."""
    first = data[:256].lstrip(b"\xef\xbb\xbf \t\r\n")[:1]
    if extension not in _BINARY:
        return b"%PDF" not in data[:1024] if extension == "pdf" else extension == "json" and first in (b"<", b"")
    is_markup = first in (b"<", b"{")
    return is_markup or not _NOT_TEXT.search(data, 0, 2048) or bool(_WIDE_TEXT.match(data) or _PICTURE.match(data))
