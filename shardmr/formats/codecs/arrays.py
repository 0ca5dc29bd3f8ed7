"""The array formats: npy, npz and ten."""

import functools
import io
import struct
import zipfile
from collections.abc import Iterator, Mapping
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmr import native
from shardmr.common.errors import FieldError
from shardmr.common.settings import limits, past_limit
from shardmr.formats.kinds import ARRAY, tagged

Array = NDArray[Any]

_TEN_MAGIC = b"~TenBin~"

NPY_HEADER = 128
"""The bytes that NumPy puts before a flat array."""
_NPY_VERSION_1 = b"\x93NUMPY\1\0"


def as_array(value: Any) -> Array:
    """An array from an array, a list or a tensor on any device. Floats that NumPy lacks widen to float32."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if is_torch_only(value) else value
    return np.asarray(value)


def is_torch_only(value: Any) -> bool:
    """Whether a tensor has a dtype that NumPy lacks."""
    return str(getattr(value, "dtype", "")).startswith(("torch.bfloat", "torch.float8"))


def npy_view(data: bytes) -> Array | None:
    """A plain array, read-only and without a copy. None for any other."""
    if (
        len(data) > 10
        and data.startswith(_NPY_VERSION_1)
        and (known := _npy_header(data[8 : (start := 10 + data[8] + 256 * data[9])]))
    ):
        return np.ndarray(*known, data, start)
    return None


def copy_pieces(out: Array, sources: list[bytes], places: Any, offsets: Any, sizes: Any) -> None:
    """From each source, the bytes at its offset go to its place among the bytes of `out`."""
    plan, target = np.empty((len(sources), 3), np.int64), out.reshape(-1).view(np.uint8)
    plan[:, 0], plan[:, 1], plan[:, 2] = places, offsets, sizes
    if native.copy:
        return native.copy.copy_pieces(target, sources, plan)
    for source, (place, offset, size) in zip(sources, plan.tolist(), strict=True):
        target[place : place + size] = np.frombuffer(source, np.uint8, size, offset)


def npy_lengths(files: list[bytes], dtype: Any) -> Array | None:
    """Their lengths, if all are flat arrays of this dtype, with headers of `NPY_HEADER` bytes."""
    headers = map(itemgetter(slice(NPY_HEADER)), files)
    sizes = list(map(_size_of_flat, headers, repeat(dtype.str)))
    return (np.array(sizes) - NPY_HEADER) // dtype.itemsize if sizes == list(map(len, files)) else None


@functools.lru_cache(maxsize=2**14)
def _size_of_flat(header: bytes, wanted: str) -> int | None:
    if not header.startswith(_NPY_VERSION_1 + struct.pack("<H", NPY_HEADER - 10)):
        return None
    shape, _, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(header[8:]))
    return NPY_HEADER + shape[0] * dtype.itemsize if len(shape) == 1 and dtype.str == wanted else None


def load_npy(data: bytes, allow_pickle: bool = False) -> Array:
    if (view := npy_view(data)) is not None:
        return view.copy()
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=allow_pickle)
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise FieldError("it holds pickled objects. If you trust the shard, pass allow_pickle=True.") from None
        raise


@functools.lru_cache(maxsize=2**14)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], Any] | None:
    """The shape and dtype of a plain array in C order. Parsing them takes twenty times as long as all else."""
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(header))
    return None if is_fortran or dtype.kind not in "biufc" or min(shape, default=1) < 1 else (shape, dtype)


def dump_npy(value: Any) -> bytes:
    is_small = type(value) is np.ndarray and value.nbytes < 2**20 and value.flags.c_contiguous
    if is_small and (header := _header_for(value.shape, value.dtype)):
        return header + value.tobytes()
    np.lib.format.write_array(buffer := io.BytesIO(), as_array(value), allow_pickle=False)
    return buffer.getvalue()


@functools.lru_cache(maxsize=2**14)
def _header_for(shape: tuple[int, ...], dtype: Any) -> bytes:
    """Empty unless the array holds numbers."""
    if dtype.kind not in "biufc":
        return b""
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue()


def load_npz(data: bytes, allow_pickle: bool) -> dict[str, Array]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > limits.decompressed_bytes:
            raise FieldError(f"its decompressed size is {past_limit('decompressed_bytes')}")
        found = {name: load_npy(archive.read(name), allow_pickle) for name in archive.namelist()}
    return {name.removesuffix(".npy"): tagged(array, ARRAY) for name, array in found.items()}


def dump_npz(value: Any) -> bytes:
    if not isinstance(value, Mapping):
        raise FieldError(f"it holds a {type(value).__name__}, not a dict of arrays. Use an npy field for one array.")
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, array in value.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), dump_npy(array))  # ZipInfo's date is fixed
    return buffer.getvalue()


def load_ten(data: bytes, allow_pickle: bool) -> list[Array]:
    chunks = list(_ten_chunks(data))
    found = []
    for header, payload in zip(chunks[::2], chunks[1::2], strict=True):
        (rank,) = struct.unpack_from("<q", header, 16)
        dtype = np.dtype(header[:8].rstrip(b"\0").decode())
        found.append(np.frombuffer(payload, dtype).reshape(struct.unpack_from(f"<{rank}q", header, 24)).copy())
    return [tagged(array, ARRAY) for array in found]


def dump_ten(value: Any) -> bytes:
    parts = []
    for array in map(as_array, value if isinstance(value, list | tuple) else [value]):
        if array.dtype.kind not in "fiu":
            raise FieldError(f"the ten format has no {array.dtype} arrays. Use an npz field.")
        code = array.dtype.str[1:]
        header = struct.pack(f"<8s8sq{array.ndim}q", code.encode(), b"", array.ndim, *array.shape)
        for chunk in (header, array.astype("<" + code).tobytes()):
            parts += [_TEN_MAGIC, struct.pack("<q", len(chunk)), chunk, bytes(-len(chunk) % 64)]
    return b"".join(parts)


def _ten_chunks(data: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(data):
        magic, size = struct.unpack_from("<8sq", data, at)
        if magic != _TEN_MAGIC or not 0 <= size <= len(data) - at - 16:
            raise ValueError(f"no whole ten chunk at byte {at}")
        yield data[at + 16 : at + 16 + size]
        at += 16 + size + -size % 64
