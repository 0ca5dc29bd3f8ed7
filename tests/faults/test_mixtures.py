"""Parts of two versions, or of two jobs, never pass for one result."""

import shutil

import pytest
from support import INLINE, captions, make_shards, write_tar

import shardmr as smr

JOB = {**INLINE, "pool": 0}


class Once:
    """Does something when the first sample passes. Its hash does not depend on what."""

    action = None

    def __call__(self, sample):
        action, Once.action = Once.action, None
        return [action and action(), sample][1]


def test_of_two_jobs_with_other_inputs_and_one_output_the_earlier_stops(tmp_path):
    def job(name):
        return smr.read(tmp_path / name).map(Once()).write(tmp_path / "out", version=1, **JOB)

    make_shards(tmp_path / "first", [3, 3])
    make_shards(tmp_path / "second", [5, 5])
    Once.action = lambda: job("second")
    with pytest.raises(smr.ShardmrError, match="Another job has taken over"):
        job("first")
    assert smr.read(tmp_path / "out").count() == 10


@pytest.mark.parametrize("use", [list, lambda dataset: dataset.write("out", version=1, **JOB)])
def test_a_shard_that_is_overwritten_in_place_while_it_is_read_is_an_error(tmp_path, monkeypatch, use):
    monkeypatch.chdir(tmp_path)
    old, new = (
        write_tar(tmp_path / name, captions(range(n, n + 300), 20_000)) for name, n in (("a.tar", 0), ("b.tar", 1))
    )
    Once.action = lambda: shutil.copyfile(new, old)
    with pytest.raises(smr.ShardmrError, match=r"a\.tar changed while it was being read"):
        use(smr.read(old).map(Once()))
    Once.action = lambda: new.rename(old)  # the open file stays whole
    assert len(list(smr.read(old).map(Once()))) == 300
