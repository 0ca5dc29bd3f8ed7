"""The copying kernel must do what slices do, and refuse what lies outside."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmr import native

pytestmark = pytest.mark.skipif(native.copy is None, reason="the copying kernel is not built")
numbers = st.integers(-1, 9) | st.sampled_from([2**63 - 1, -(2**63)])


@given(st.lists(st.tuples(st.binary(min_size=4, max_size=9), numbers, numbers, numbers), max_size=3))
def test_pieces_are_copied_or_refused(pieces):
    out, expected = bytearray(9), bytearray(9)
    arguments = out, [piece[0] for piece in pieces], np.array([piece[1:] for piece in pieces], np.int64)
    for source, place, offset, size in pieces:
        if min(place, offset, size) < 0 or offset + size > len(source) or place + size > 9:
            with pytest.raises(ValueError, match="outside"):
                native.copy.copy_pieces(*arguments)
            return
        expected[place : place + size] = source[offset : offset + size]
    native.copy.copy_pieces(*arguments)
    assert out == expected


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 6)), max_size=4))
def test_pieces_are_read_whole_or_not_at_all(tmp_path_factory, pieces):
    (path := tmp_path_factory.getbasetemp() / "pieces").write_bytes(b"0123456789")
    with path.open("rb") as file:
        expected = [os.pread(file.fileno(), size, offset) for offset, size in pieces]
        found = native.copy.read_pieces(np.array([(file.fileno(), *piece) for piece in pieces], np.int64))
    assert found == (expected if list(map(len, expected)) == [size for _, size in pieces] else None)
    assert native.copy.read_pieces(np.array([-1, 0, 1])) is None
