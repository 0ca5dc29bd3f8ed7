"""With the kernel, the same samples share a row."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmr import native
from shardmr.ops.fitting import fill_row

pytestmark = pytest.mark.skipif(native.fit is None, reason="the packing kernel is not built")


@settings(max_examples=400)
@given(st.lists(st.sampled_from([1, 7, 100, 4096, 18 * 10**6, 10**16]), min_size=1, max_size=3), st.integers(0, 2**32))
def test_the_python_code_is_the_oracle(room, seed):
    rng, room = np.random.default_rng(seed), np.array(room)
    shares = rng.random((rng.integers(1, 300), len(room))) ** rng.choice([0.3, 1, 4, 30], len(room))
    sizes = np.minimum((shares.round(rng.choice([1, 6])) * room).astype(np.int64), room)
    with mock.patch.object(native, "fit", None):
        wanted = fill_row(sizes, room)
    assert fill_row(sizes, room).tolist() == wanted.tolist() and wanted[0] and (sizes[wanted].sum(0) <= room).all()
