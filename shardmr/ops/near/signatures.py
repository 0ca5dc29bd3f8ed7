"""What stands for a text, an image or a vector: a *signature* that proposes duplicates, and a *detail* that decides.

A signature has a few hundred bytes. A text's is its MinHash. An image becomes a vector of its coarse structure and
colour. A vector's is the sides of 512 random planes that it lies on (SimHash), and then its own values in 8 bits each.
Those values are also its detail.
"""

import functools
import re
import string
import unicodedata
import zlib
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardmr.common.errors import FieldError
from shardmr.common.seeds import split_mix
from shardmr.formats import codecs
from shardmr.formats.codecs.arrays import Array, as_array
from shardmr.formats.kinds import Kind, is_array, tag_of
from shardmr.image.transforms import Resize

TEXT, IMAGE, VECTOR = "text", "an image", "a vector"
THRESHOLDS = {TEXT: 0.7, IMAGE: 0.95, VECTOR: 0.95}
PLANE_BYTES = 64
DETAIL_SIDE, _COLOUR_SIDE = 256, 16

_HASHES, _SHINGLES_AT_ONCE = 128, 4096
_MOST_DIMENSIONS = 2**14
# These scripts put no spaces between words. In Chinese, Japanese and Yi, each sign counts as one.
SIGNS = "\u3040-\u312f\u31f0-\u31ff\u3400-\u9fff\ua000-\ua48f\uf900-\ufaff\U00020000-\U0003ffff"
# Thai, Lao, Burmese, Khmer and their kin have few letters, which all long texts share. So each run of four counts.
LETTERS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a00-\u1aaf\u1b00-\u1b7f\ua980-\ua9ff\uaa60-\uaadf"
WORD_LETTERS = 4
_BETWEEN_LETTERS = re.compile(f"([{LETTERS}])[\\s\u200b]+(?=[{LETTERS}])")
_ASCII_WORDS = bytes(
    code if code > 127 or chr(code) in f"{string.ascii_lowercase}{string.digits}_" else 32 for code in range(256)
)
_SIDE, _FREQUENCIES, _COLOUR_FREQUENCIES = 64, 16, 6
_TO_YUV = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])


class Signature(NamedTuple):
    kind: str
    data: bytes


def signature_of(field: str, value: Any) -> Signature:
    """`field` is the value's name, or "" for a function's result."""
    if _is_image(field, value):
        return Signature(IMAGE, of_vector(image_vector(value)))
    if isinstance(value, str):
        return Signature(TEXT, of_text(value))
    if is_array(value) or isinstance(value, list | tuple):
        return Signature(VECTOR, of_vector(as_array(value) if is_array(value) else np.array(value)))
    raise FieldError(
        f"It is {type(value).__name__}, and not text, an image or a vector. Name a field such as txt, jpg or emb.npy, or "
        "give a function that decodes it."
    )


def detail_of(field: str, value: Any) -> bytes:
    """Of an image or a text."""
    if not _is_image(field, value):
        runs = _runs(value) | np.uint32(1)
        runs[: len(runs) // 2] ^= np.uint32(1)
        runs.sort()
        return runs[np.append(True, runs[1:] != runs[:-1])].tobytes()
    from PIL import Image

    grey, *colours = Image.fromarray(_pixels(value, DETAIL_SIDE).astype(np.uint8)).convert("YCbCr").split()
    planes = [grey, *(own.reduce(DETAIL_SIDE // _COLOUR_SIDE) for own in colours)]
    return zlib.compress(b"".join(plane.tobytes() for plane in planes), 1)


def _is_image(field: str, value: Any) -> bool:
    tag = tag_of(value)
    return codecs.is_image(field) or bool(tag and tag.kind is Kind.IMAGE) or hasattr(value, "getbands")


def _random(count: int, seed: int) -> Array:
    return split_mix(np.arange(count, dtype=np.uint64) + np.uint64(seed << 40))


_FACTORS = _random(_HASHES, 1).astype(np.uint32)[:, None] | np.uint32(1)


@functools.cache
def _word_pattern() -> re.Pattern[str]:
    """Combining marks, such as the vowels of Indian scripts, are part of a word, though `re` does not count them."""
    marks = "".join(chr(code) for code in range(0x300, 0x10000) if unicodedata.category(chr(code)) in ("Mn", "Mc"))
    return re.compile(f"([{LETTERS}]+)|([{SIGNS}]|(?:[^\\W{SIGNS}{LETTERS}]+[{marks}]*)+)")


def _words(text: str) -> list[bytes]:
    if text.isascii():
        return text.lower().encode().translate(_ASCII_WORDS).split()
    text = unicodedata.normalize("NFKC", text).casefold()
    pieces = _BETWEEN_LETTERS.sub(r"\1", text).encode(errors="replace").translate(_ASCII_WORDS).split()
    words = []
    for piece in pieces:
        if piece.isascii():
            words.append(piece)
            continue
        for letters, word in _word_pattern().findall(piece.decode()):
            starts = range(max(len(letters) - WORD_LETTERS, 0) + 1)
            words += [word.encode()] if word else [letters[at : at + WORD_LETTERS].encode() for at in starts]
    return words


def _runs(text: str) -> Array:
    """The hashes of its runs of two and of three words, without case or punctuation."""
    words = [b"", b"", *(_words(text) or [text.strip().encode(errors="replace")]), b"", b""]  # so the ends count fully
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, words), np.uint64, len(words))
    pairs = hashes[:-1] * np.uint64(0x9E3779B97F4A7C15) + hashes[1:]
    triples = pairs[:-1] * np.uint64(0xD6E8FEB86659FD93) + hashes[2:]
    return (np.concatenate([pairs[1:-1], triples]) >> np.uint64(32)).astype(np.uint32)


def of_text(text: str) -> bytes:
    """A byte is kept of each least hash."""
    runs = _runs(text)
    pieces = (runs[at : at + _SHINGLES_AT_ONCE] for at in range(0, len(runs), _SHINGLES_AT_ONCE))
    least = functools.reduce(np.minimum, ((_FACTORS * piece).min(axis=1) for piece in pieces))
    return (least >> 1).astype(np.uint8).tobytes()


def _pixels(image: Any, side: int) -> Array:
    image = codecs.images_module().still(image) if isinstance(image, bytes) else image
    pixels = Resize((side, side), "bilinear")({"jpg": image})["jpg"]
    return np.broadcast_to(codecs.images_module().grey_or_rgb(pixels), (side, side, 3))


@functools.cache
def _cosines() -> tuple[Array, Array]:
    """The first rows of the DCT, and a weight for each coefficient that makes up for photos' fall with frequency."""
    numbers = np.arange(_FREQUENCIES)
    return np.cos(np.pi * numbers[:, None] * (np.arange(_SIDE) + 0.5) / _SIDE) / _SIDE, np.hypot(
        numbers[:, None], numbers
    )


def image_vector(image: Any) -> Array:
    """The low frequencies that perceptual hashes take. They keep their sizes, so that noise in faint ones is harmless."""
    pixels = _pixels(image, _SIDE)
    cosines, weights = _cosines()
    planes = cosines @ (pixels @ _TO_YUV.T).transpose(2, 0, 1) @ cosines.T * weights
    # An image of one colour has no frequencies, so its mean colour counts too, faintly.
    angles = pixels.mean(axis=(0, 1))[:, None] * np.pi / 255 * [1, 2, 4, 8]
    colours = planes[1:, :_COLOUR_FREQUENCIES, :_COLOUR_FREQUENCIES]
    return np.concatenate([planes[0], colours, np.cos(angles), np.sin(angles)], axis=None)


@functools.lru_cache(maxsize=4)
def _planes(dimensions: int) -> Array:
    """Small whole numbers, so that a product with them is exact on any machine."""
    dice = _random(dimensions * PLANE_BYTES * 8, 2).view(np.uint8).reshape(dimensions, -1, 8) & 1
    return 2 * dice[:, :, :7].sum(axis=2, dtype=np.float32) - 7


def of_vector(vector: Array) -> bytes:
    vector = vector[0] if vector.ndim == 2 and len(vector) == 1 else vector
    if vector.ndim != 1 or vector.dtype.kind not in "biuf" or not 1 < len(vector) <= _MOST_DIMENSIONS:
        raise FieldError(
            f"It is {vector.dtype} of shape {vector.shape}. A vector has 2 to {_MOST_DIMENSIONS:,} numbers."
        )
    if not 0 < (peak := np.abs(vector := vector.astype(float)).max()) < np.inf:
        raise FieldError(f"Its largest value is {peak}, so it has no direction. Filter the sample.")
    rounded = np.rint(vector / peak * 127).astype(np.float32)
    return np.packbits(rounded @ _planes(len(vector)) > 0).tobytes() + rounded.astype(np.int8).tobytes()
