import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import captions, keys, make_shards, photo, plain, read_tars, run_script, shard_bytes

import shardmr as smr


def test_a_pass_that_was_left_early_does_not_count_and_a_whole_one_does():
    made = []
    dataset = smr.range(6).map(lambda n: made.append(n) or [n]).cache()
    assert list(dataset.take(2)) == [[0], [1]]
    for _ in range(3):
        assert [sample.pop() for sample in dataset] == list(range(6))
    assert made == [0, 1, *range(6)]


def test_memory_stays_within_max_bytes(tmp_path):
    script = """
        import resource
        dataset = smr.range(400).map(lambda n: bytes([n % 256]) * 10**6).cache(max_bytes=2e7)
        assert [[data[0] for data in dataset] for _ in range(2)] == [[n % 256 for n in range(400)]] * 2
        print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
    """
    assert int(run_script(tmp_path, script)[0]) < 150_000


def test_a_cache_at_a_path_is_ordinary_shards_that_a_loader_takes(tmp_path):
    dataset = smr.read(make_shards(tmp_path / "in", [5, 5])).filter(lambda s: int(s["cls"]) % 2).cache(tmp_path / "c")
    assert plain(dataset) == read_tars(tmp_path / "c") == captions(range(1, 10, 2))
    assert sorted(next(iter(dataset.loader(5, workers=0)))["__key__"]) == keys(dataset)


def test_an_interrupted_cache_resumes_and_a_stale_one_is_made_anew(tmp_path):
    def cached(factor):
        def scale(n):
            with open(tmp_path / "log", "a") as log:
                log.write("x")
            if n == 4 and (tmp_path / "trap").exists():
                raise KeyboardInterrupt
            return factor * n

        return smr.range(12, samples_per_shard=2).map(scale).cache(tmp_path / "cache")

    (tmp_path / "trap").touch()
    with pytest.raises(KeyboardInterrupt):
        list(cached(2))
    assert len(shard_bytes(tmp_path / "cache")) < 6
    (tmp_path / "trap").unlink()
    assert list(cached(2)) == list(cached(2)) == list(range(0, 24, 2))
    assert len((tmp_path / "log").read_text()) == 13
    assert list(cached(3)) == list(range(0, 36, 3))


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
NAMES = st.sampled_from(["txt", "cls", "json", "JPG", "a/b", "__key__", "__url__", "shardmr.json", "value", 3, ""])
VALUES = st.recursive(
    LEAVES, lambda v: st.lists(v, max_size=3) | st.tuples(v, v) | st.dictionaries(NAMES, v), max_leaves=8
)


@given(VALUES.filter(lambda value: value is not None))
def test_any_plain_value_comes_back_exactly(tmp_path_factory, value):
    dataset = smr.range(1).map(lambda _: value)
    (found,) = dataset.cache(tmp_path_factory.mktemp("cache"))
    assert repr(found) == repr(value) or plain([found]) == plain([value])


def test_images_arrays_and_tensors_come_back_without_loss(tmp_path):
    sample = {"jpg": photo(), "pil.jpg": Image.fromarray(photo()), "pth": torch.ones(2), "cls": np.int16(3)}
    (found,) = smr.from_items([sample]).cache(tmp_path)
    assert all(
        isinstance(found[name], type(value)) and np.array_equal(found[name], value) for name, value in sample.items()
    )
    with pytest.raises(smr.ShardmrError, match="set cannot be cached"):
        list(smr.from_items([{1}]).cache(tmp_path / "other"))
