import json
import os
import shutil

import pytest
from support import INLINE, captions, cli, make_shards, read_tars, run_script, shard_bytes, upper, write_tar

import shardmr as smr


@pytest.fixture
def source(tmp_path):
    return make_shards(tmp_path / "in", [2, 2, 2])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def reasons(report):
    return {os.path.basename(name): reason for name, reason in report.reasons.items()}


def test_only_missing_damaged_and_uncommitted_shards_are_made_again(tmp_path, out):
    dataset = smr.read(make_shards(tmp_path / "in", [2] * 6)).map(upper)
    dataset.write(out, **INLINE)
    whole = shard_bytes(out)
    (out / "in-000.tar").unlink()
    (out / ".shardmr" / "in-001.tar.json").write_text('{"format": 1, "si')
    (out / "in-002.tar").write_bytes(whole["in-002.tar"].replace(b"CAPTION", b"ALTERED"))
    os.truncate(out / "in-003.tar", 1000)
    os.utime(out / "in-004.tar")
    report = dataset.write(out, **INLINE)
    assert sorted(reasons(report)) == [f"in-00{n}.tar" for n in range(4)]
    assert (report.shards_run, report.shards_reused, report.written, shard_bytes(out)) == (4, 2, 12, whole)


def test_a_changed_or_added_input_runs_alone_and_a_dry_run_says_so(source, out):
    dataset = smr.read(source).map(upper)
    assert len(dataset.write(out, dry_run=True).reasons) == 3 and not out.exists()
    dataset.write(out, **INLINE)
    write_tar(source / "in-001.tar", captions([7, 8]))
    write_tar(source / "in-003.tar", captions([9]))
    before = shard_bytes(out)
    dry = dataset.write(out, dry_run=True)
    assert reasons(dry) == {"in-001.tar": "its input changed", "in-003.tar": "it is new"}
    assert "2 shards would run, and 2 would be reused" in str(dry) and shard_bytes(out) == before
    assert reasons(dataset.write(out, **INLINE)) == reasons(dry)
    assert read_tars(out) == [upper(sample) for sample in captions([0, 1, 7, 8, 4, 5, 9])]
    assert len(json.loads(cli("status", out, "--json").stdout)["jobs"]) == 1


def test_changed_code_stops_and_names_the_op(source, out):
    def job(size, **options):
        return smr.read(source).map(upper).filter(lambda s: len(s["txt"]) < size).write(out, **INLINE, **options)

    job(100)
    with pytest.raises(smr.ShardmrError, match=r"code has changed.*filter\(<lambda>.*overwrite"):
        job(1)
    with pytest.raises(smr.ShardmrError, match="write is different"):
        job(100, quality=50)
    assert smr.read(out).count() == 6
    assert job(1, existing="keep").shards_run == 0
    assert job(1, existing="overwrite").filtered == 6


def test_a_version_stands_for_the_code(source, out):
    smr.read(source).map(upper).write(out, version="a", **INLINE)
    assert smr.read(source).write(out, version="a", **INLINE).shards_reused == 3
    with pytest.raises(smr.ShardmrError, match="version='b'"):
        smr.read(source).map(upper).write(out, version="b", **INLINE)


PROGRAM = """
    import dataclasses, functools, logging, re, threading
    import numpy as np
    import library
    LIMIT = 1
    WORDS = {"alpha", "beta", "gamma"}
    PATTERN, TABLE, log = re.compile("x"), np.arange(3), logging.getLogger("mine")
    def helper(n):
        return n + 2 if n < 99 else helper(n - 1)
    @dataclasses.dataclass
    class Scale:
        by: int = 3
        def __call__(self, sample):
            return {**sample, "id": self.by * 4}
    def make(offset):
        def process(sample, bias=5, *, gain):
            # a comment
            import late
            log.debug(PATTERN, TABLE, "a" in {"a", "b", "c"}, len(WORDS), LIMIT, helper(offset), library.far())
            return sample
        return process
    dataset = smr.read("in").map(functools.partial(make(6), gain=7)).map(Scale(8))
    try:
        print(dataset.write("out", client="inline", dry_run=os.path.exists("out")).shards_reused)
    except smr.ShardmrError as error:
        print(error)
"""
EDITS = [("LIMIT = 1", "LIMIT = 0"), ("n + 2", "n - 2"), ("* 4", "* 40"), ("bias=5", "bias=0"), ("make(6)", "make(0)")]
EDITS += [
    ("gain=7", "gain=0"),
    ("Scale(8)", "Scale(0)"),
    ("gamma", "delta"),
    ('"x"', '"y"'),
    ("arange(3)", "arange(4)"),
]


def test_the_fingerprint_sees_what_matters_and_nothing_else(tmp_path, source):
    def run(program, hash_seed):
        environment = {**os.environ, "PYTHONHASHSEED": str(hash_seed), "PYTHONDONTWRITEBYTECODE": "1"}
        return run_script(tmp_path, program, env=environment)[0].strip()

    (tmp_path / "library.py").write_text("def far():\n    return 1")
    (tmp_path / "late.py").write_text("A = 1")
    assert run(PROGRAM, 1) == "0"
    assert run("\n\n" + PROGRAM.replace("# a comment", '"""A docstring."""'), 2) == "3"
    for old, new in EDITS:
        assert "code has changed" in run(PROGRAM.replace(old, new), 3), new
    (tmp_path / "late.py").write_text("A = 2")
    assert "code has changed" in run(PROGRAM, 4)
    (tmp_path / "late.py").write_text("A = 1  # as it was")
    assert run(PROGRAM, 4) == "3"
    (tmp_path / "library.py").write_text("def far():\n    return 2")
    assert "code has changed" in run(PROGRAM, 4)


def test_another_datasets_outputs_are_not_replaced_but_a_moved_input_is_the_same(tmp_path, source, out):
    smr.read(source).write(out, **INLINE)
    with pytest.raises(smr.ShardmrError, match="collide"):
        smr.read(make_shards(tmp_path / "other", [1])).write(out, **INLINE)
    shutil.move(source, tmp_path / "moved")
    assert smr.read(tmp_path / "moved").write(out, **INLINE).shards_reused == 3


def test_a_job_without_its_bad_input_finishes_the_folder(source, out):
    os.truncate(source / "in-001.tar", 700)
    with pytest.raises(smr.ShardmrError, match="truncated"):
        smr.read(source).write(out, **INLINE)
    (source / "in-001.tar").unlink()
    smr.read(source).write(out, **INLINE)
    assert smr.read(out).count() == 4


def test_fewer_items_than_before_leave_no_stale_shard(out):
    smr.from_items(captions(range(6)), samples_per_shard=2).write(out, **INLINE)
    fewer = smr.from_items(captions(range(3)), samples_per_shard=2)
    with pytest.raises(smr.ShardmrError, match=r"earlier run.*shard-000002"):
        fewer.write(out, **INLINE)
    fewer.write(out, existing="overwrite", **INLINE)
    assert read_tars(out) == captions(range(3)) and smr.read(out).count() == 3


def test_a_record_from_a_newer_release_is_refused(source, out):
    smr.read(source).write(out, **INLINE)
    (out / ".shardmr" / "in-000.tar.json").write_text('{"format": 99}')
    with pytest.raises(smr.ShardmrError, match="Upgrade"):
        smr.read(source).write(out, **INLINE)
