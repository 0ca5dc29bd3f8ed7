"""No command and no temporary file outlives its process."""

import os
import signal

import pytest
from support import INLINE, captions, is_gone, make_shards, run_script, start_script, until

import shardmr as smr
from shardmr.common import cleanup

SLEEPER = "(sleep 300 & echo $! > {0}/pid.new; mv {0}/pid.new {0}/pid); sleep 300"
WORK = {
    "spills": "for sample in smr.read('in').shuffle_all(0): open('pid', 'w'); time.sleep(300)",
    "writer": "writer = smr.TarWriter('tmp/a.tar'); open('pid', 'w'); time.sleep(300)",
    "shell": "list(smr.read('in').shell({command!r}))",
    "shell in a pool": "smr.read('in').shell({command!r}).write('out', client='inline', pool=1)",
    "pipe": "list(smr.read('pipe:' + {command!r}))",
}


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_nothing(tmp_path, work, number):
    make_shards(tmp_path / "in", [1])
    (scratch := tmp_path / "tmp").mkdir()
    source = "import time\n" + WORK[work].format(command=SLEEPER.format(tmp_path))
    process = start_script(tmp_path, source, env={**os.environ, "TMPDIR": str(scratch)})
    until((tmp_path / "pid").exists)
    assert work == "pipe" or list(scratch.iterdir())
    process.send_signal(number)
    process.wait()
    until(lambda: not list(scratch.iterdir()), 20)
    until(lambda: work in ("spills", "writer") or is_gone(int((tmp_path / "pid").read_text())), 20)


def test_a_timeout_ends_what_a_command_left_in_the_background(tmp_path):
    with pytest.raises(smr.ShardmrError, match="timed out"):
        list(smr.from_items(captions([0])).shell(SLEEPER.format(tmp_path), timeout=2))
    until(lambda: is_gone(int((tmp_path / "pid").read_text())), 20)


def test_a_later_run_removes_the_spills_of_a_process_that_is_gone(tmp_path):
    run_script(
        tmp_path,
        "import os; from shardmr.common import cleanup; os.makedirs('scratch/' + cleanup.owner_prefix() + 'a')",
    )
    (alive := tmp_path / "scratch" / f"{cleanup.owner_prefix()}b").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDMR_SCRATCH", str(tmp_path / "scratch"))
        assert len(list(smr.from_items(captions(range(3))).shuffle_all(0))) == 3
    assert list((tmp_path / "scratch").iterdir()) == [alive]


def test_a_quarantine_beside_a_shard_without_failures_is_removed(tmp_path):
    def rival(sample):
        (tmp_path / "out/.shardmr/failed").mkdir(exist_ok=True)
        (tmp_path / "out/.shardmr/failed/shard-000000.tar.failed.tar").write_bytes(b"")
        return sample

    smr.from_items(captions([0])).map(rival).write(tmp_path / "out", pool=0, **INLINE)
    assert not list(tmp_path.rglob("*.failed.tar"))
