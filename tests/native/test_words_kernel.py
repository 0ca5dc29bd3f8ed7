from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmr import native
from shardmr.ops.word_runs import RunIndex

pytestmark = pytest.mark.skipif(native.words is None, reason="the kernel for runs of words is not built")

PIECES = ["a", "B", "long" * 5, "é", "ß", "7", "猫", "ก", "\U00020bb7", "\ud800", "'", "\u00ad", "-", " ", " ", " "]
texts = st.lists(st.sampled_from(PIECES), max_size=40).map("".join)


@given(st.lists(texts, max_size=4), texts, texts, st.sampled_from([1, 2, 5, 13]), st.integers(0, 9))
def test_the_kernel_passes_over_no_text_that_matches(items, before, after, size, cut):
    index = RunIndex([*items, " ".join(["word"] * 13)], size)
    for text in (before, *(before + item[cut:] + after for item in items), *items):
        with mock.patch.object(native, "words", None):
            expected = index.match(text)
        assert index.match(text) == expected
