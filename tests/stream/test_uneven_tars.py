"""Tars from others whose samples differ in size or in their fields, or lie apart."""

from collections import Counter

import pytest
from stream_support import keys, run, states
from support import tar_bytes

import shardmr as smr

either_size = pytest.mark.parametrize("counted", [True, False])


@pytest.mark.parametrize("counted", [True])
@pytest.mark.parametrize("lanes", [None, 2])
def test_small_tars_come_exactly_once_in_each_pass_from_anywhere(tmp_path, web, counted, lanes):
    for name, count, size in (("a", 200, 100), ("b", 200, 9000), ("c", 0, 0), ("d", 2, 1)):
        (tmp_path / f"{name}.tar").write_bytes(tar_bytes([(f"{name}{n}.bin", bytes(size)) for n in range(count)]))
    found = keys(smr.read(tmp_path), 67, 12, lanes=lanes)[0]
    assert len(set(found[:402])) == len(set(found[402:])) == 402
    state = states(keys(smr.read(tmp_path), 7, 3, 2, lanes=lanes)[1])
    assert keys(smr.read(f"{web.url}/{{a,b,c,d}}.tar"), 100, 2, 1, state)[0] == found[42:242]


def test_large_tars_with_samples_of_other_sizes_come_about_evenly(tmp_path):
    for name, size in (("a", 3000), ("b", 7000)):
        (tmp_path / f"{name}.tar").write_bytes(tar_bytes([(f"{name}{n}.bin", bytes(size)) for n in range(2000)]))
    found = keys(smr.read(tmp_path), 1000, 4)[0]
    assert len(set(found)) > 3700 and abs(Counter(key[0] for key in found)["a"] - 2000) < 100


@either_size
@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("moved", [[1001], [1000], range(801, 2000, 2)])
def test_files_that_were_added_at_the_end_never_give_half_a_sample(tmp_path, web, counted, is_remote, moved):
    members = [(f"{n}.{field}", b"1") for n in range(1000) for field in ("cls", "txt")]
    ordered = [own for at, own in enumerate(members) if at not in moved] + [members[at] for at in moved]
    (tmp_path / "a.tar").write_bytes(tar_bytes(ordered))
    data, found = smr.read(f"{web.url}/a.tar" if is_remote else tmp_path), []
    for rank in range(2):
        try:
            for batch in data.stream(1, 500, lanes=4, workers=0, collate=list, rank=rank, world_size=2):
                found += batch
        except smr.ShardmrError as error:
            assert not counted and "lie apart" in str(error)
    assert all({"cls", "txt"} <= sample.keys() for sample in found) and (len(found) == 1000) == counted


def test_a_field_that_some_samples_lack_costs_no_download(tmp_path, web):
    members = [(f"{n}.{field}", bytes(9000)) for n in range(1000) for field in ("bin", "txt")[: 1 + (n % 7 > 0)]]
    (tmp_path / "a.tar").write_bytes(data := tar_bytes(members))
    assert {len(sample) for sample in run(smr.read(f"{web.url}/a.tar"), 50, 1, lanes=2, collate=list)[0]} == {3, 4}
    assert web.sent < len(data) / 3
