import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import INLINE

import shardmr as smr

JOB = {**INLINE, "pool": 0}


def documents(lengths, per_shard=7):
    """Item i of document n is 1000 * (n + 1) + i."""
    arrays = [1000 * (n + 1) + np.arange(size, dtype=np.int32) for n, size in enumerate(lengths)]
    return smr.from_items([{"ids.npy": ids, "labels.npy": -ids} for ids in arrays], samples_per_shard=per_shard)


def pieces_of(rows, length):
    pieces = []
    for row in rows:
        ids, segments = row["ids.npy"], row["segments.npy"]
        assert len(ids) == length and segments[0] == 1 and (ids[segments == 0] == 5).all()
        assert (row["labels.npy"] == np.where(ids >= 1000, -ids, -100)).all()
        pieces += [ids[segments == number].tolist() for number in range(1, segments.max() + 1)]
    return pieces


@given(st.lists(st.integers(0, 30), min_size=1, max_size=25), st.booleans(), st.booleans(), st.integers(1, 40))
def test_no_item_is_lost_in_a_job_a_loop_or_a_loader(tmp_path_factory, lengths, split, has_eos, length):
    length = length if split else length + 31
    marks = {"eos": {"ids.npy": 2} if has_eos else None, "pad": {"ids.npy": 5, "labels.npy": -100}}
    packed = documents(lengths).pack_sequences("ids.npy labels.npy", length, split, **marks)
    whole = [[*range(1000 * n, 1000 * n + size), *[2] * has_eos] for n, size in enumerate(lengths, 1)]
    written = packed.write(tmp_path_factory.mktemp("rows"), **JOB)
    batches = packed.loader(3, drop_last=False, workers=0, format="numpy")
    rows = [{name: batch[name][at] for name in batch} for batch in batches for at in range(len(batch["ids.npy"]))]
    looped = pieces_of(packed, length)
    assert looped == pieces_of(written.dataset.decode(), length) and written.written == packed.count()
    for pieces in (looped, pieces_of(rows, length)):
        assert sorted(item for piece in pieces for item in piece) == sorted(item for own in whole for item in own)
        assert all(len({item // 1000 for item in piece} - {0}) <= 1 for piece in pieces)
        assert split or sorted(pieces) == sorted(filter(None, whole))


def test_whole_samples_fill_their_rows_and_each_epoch_has_other_rows():
    lengths = np.random.default_rng(0).lognormal(4, 1, 3000).astype(int).clip(1, 512)
    packed = documents(lengths, 1000).pack_sequences("ids.npy", 512, split=False).to_tuple("ids.npy")
    loader = packed.loader(4, workers=0, format="numpy")
    first, second = (np.concatenate([batch[0] for batch in loader]) for _ in range(2))
    assert (first > 0).mean() > 0.98 < np.mean([row[0] > 0 for row in packed])
    assert len({*map(bytes, first)} & {*map(bytes, second)}) < len(first) / 4


def test_a_sample_that_is_too_long_fails_alone(tmp_path):
    packed = documents([3, 9, 4]).pack_sequences("ids.npy", 8, split=False)
    for use in (list, lambda dataset: len(dataset.loader(1))):
        with pytest.raises(smr.ShardmrError, match=r'"0+1".*"ids.npy" has 9 items'):
            use(packed)
    report = packed.map(dict).write(tmp_path, max_failures=1, client="inline", pool=2)
    assert (report.read, report.failed, report.written) == (3, 1, 1)


def test_pad_pads_the_named_fields_of_dicts_and_tuples():
    pad = smr.Pad({"ids.npy": 0, "labels.npy": -100}, multiple=4)
    for dataset, name in (
        (documents([2, 5, 0]), "labels.npy"),
        (documents([2, 5, 0]).to_tuple("ids.npy labels.npy"), 1),
    ):
        (batch,) = dataset.loader(3, shuffle=False, workers=0, collate=pad)
        assert batch[name].shape == (3, 8) and batch[name][0].tolist() == [-1000, -1001, *[-100] * 6]
    assert smr.Pad({0: 9})([([1],), ([],)])[0].tolist() == [[1], [9]]
    with pytest.raises(smr.ShardmrError, match="uint8, which cannot hold -1"):
        smr.Pad({"a": -1})([{"a": np.zeros(1, "u1")}])
