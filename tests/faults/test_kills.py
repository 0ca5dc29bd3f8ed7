"""Whatever dies, and whenever, a rerun ends with the bytes of an undisturbed run."""

import json
import os
import resource
import signal
import subprocess
import time

import psutil
import pytest
from support import (
    INLINE,
    cli,
    is_gone,
    leftovers,
    make_shards,
    run_script,
    start_script,
    until,
)

import shardmr as smr

pytestmark = pytest.mark.usefixtures("support_in_scripts")

STEPS = ["mid-shard", "before publishing", "before the record", "after the record"]
DRIVER_STEPS = [*STEPS, "before the header", "before the manifest", "before the last state"]

# The function installs the trap in whichever process runs it. The trap kills its victim once.
JOB = """
    import json, signal
    from support import first_time, upper
    step, victim, out, options = json.loads(sys.argv[1])
    driver = os.getpid()

    def trap(at):
        if at == step and first_time("sprung"):
            os.kill(driver if victim == "driver" else os.getpid(), signal.SIGKILL)
            time.sleep(60)

    def trapped(publish, name_of):
        def call(*arguments):
            name = name_of(*arguments)
            for ending, at in {
                "1.tar": "before publishing", "1.tar.json": "before the record", "header.json": "before the header",
                "manifest.json": "before the manifest",
            }.items():
                name.endswith(ending) and trap(at)
            name.endswith("state.json") and os.path.exists("manifest") and trap("before the last state")
            result = publish(*arguments)
            name.endswith("manifest.json") and first_time("manifest")
            name.endswith("1.tar.json") and trap("after the record")
            return result
        return call

    def install():
        from shardmr.storage import location
        from shardmr.storage.location import PendingFile
        if not hasattr(PendingFile, "is_trapped"):
            PendingFile.is_trapped = True
            PendingFile.publish = trapped(PendingFile.publish, lambda draft: draft.location.name)
            location.write_quickly = trapped(location.write_quickly, lambda path, *_: path)

    def process(sample):
        install()
        sample["cls"] == b"15" and trap("mid-shard")
        return upper(sample)

    install()
    smr.read("in").map(process).write(out, version=1, **options)
"""


def start_job(output, step, victim, **options):
    arguments = json.dumps([step, victim, output.url, {**options, **output.options}])
    return start_script(output.folder, JOB, arguments)


def finish(process, tmp_path, status):
    errors = process.communicate(timeout=120)[1]  # returns once every process that shares stderr has gone
    assert process.returncode == status and (tmp_path / "sprung").exists(), errors


def on_both_stores(steps, quick_on_s3):
    cases = [pytest.param("s3", step, marks=[pytest.mark.slow] * (step not in quick_on_s3)) for step in steps]
    return pytest.mark.parametrize(
        ("output", "step"), [*(("disk", step) for step in steps), *cases], indirect=["output"]
    )


@on_both_stores(DRIVER_STEPS, ["before publishing", "before the record"])
def test_a_killed_driver_resumes(tmp_path, output, step):
    finish(start_job(output, step, "driver", pool=0), tmp_path, -signal.SIGKILL)
    report = output.rerun_and_compare()
    assert step not in ("after the record", "before the manifest") or report.shards_reused


@on_both_stores(STEPS, ["mid-shard"])
def test_a_job_survives_a_killed_worker(tmp_path, output, step):
    finish(start_job(output, step, "worker", pool=0), tmp_path, 0)
    assert output.rerun_and_compare().shards_run == 0


def test_a_job_survives_a_killed_child(tmp_path, output):
    finish(start_job(output, "mid-shard", "child", pool=2), tmp_path, 0)
    assert output.rerun_and_compare().shards_run == 0


def test_an_upload_that_a_kill_left_open_is_aborted_and_a_strangers_is_not(tmp_path, on_s3, bucket):
    output = on_s3
    finish(start_job(output, "mid-shard", "driver", client="inline"), tmp_path, -signal.SIGKILL)
    for key in ("out/in-001.tar", "out/theirs.tar"):
        bucket.boto.create_multipart_upload(Bucket=bucket.name, Key=key)
    output.dataset.write(output.url, version=1, **INLINE, **output.options)
    assert [upload["Key"] for upload in bucket.open_uploads()] == ["out/theirs.tar"]


SLOW = """
    def slow(sample):
        if sample["cls"] == b"15":
            open("busy", "w")
            time.sleep(600)
        return {**sample, "txt": sample["txt"].upper()}
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("front", ["python", "command"])
def test_a_signal_stops_everything_and_leaves_a_job_that_resumes(tmp_path, on_disk, stock_collector, number, front):
    output = on_disk
    start = {
        "python": "    smr.read('in').map(slow).write('out', version=1, pool=1)",
        "command": "    if __name__ == '__main__':\n        from shardmr.cli import main\n"
        "        main('map in -o out --fn script.py:slow --version 1'.split())",
    }[front]
    process = start_script(tmp_path, SLOW + start, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    until((tmp_path / "busy").exists)
    family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    process.send_signal(number)
    process.communicate(timeout=30)
    assert process.returncode in (128 + number, -number) and all(map(is_gone, family)) and not leftovers(tmp_path)
    assert "interrupted" in cli("status", tmp_path / "out").stdout
    assert output.rerun_and_compare().shards_run >= 1


def test_cancel_stops_running_tasks_on_the_users_cluster(tmp_path, client):
    def stuck(sample):
        (tmp_path / f"pid{os.getpid()}").touch()
        time.sleep(600)

    job = smr.read(make_shards(tmp_path / "in", [1] * 9)).map(stuck).submit(tmp_path / "out", client=client)
    pid = int(until(lambda: list(tmp_path.glob("pid*")))[0].name[3:])
    job.cancel()
    with pytest.raises(smr.ShardmrError, match="cancelled"):
        job.result(timeout=0)
    assert job.status().state == "cancelled" and is_gone(pid) and not leftovers(tmp_path)


def test_a_full_disk_is_a_clear_error_and_the_job_resumes(tmp_path, on_disk):
    output = on_disk

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    source = "smr.read('in').map(lambda s: {**s, 'txt': s['txt'].upper()}).write('out', version=1, max_failures=99)"
    process = start_script(tmp_path, source, preexec_fn=limit_files)
    assert "no space is left" in process.communicate()[1] and not list(tmp_path.glob("out/*.tar"))
    output.rerun_and_compare()


def test_a_really_full_file_system_is_the_same(tmp_path, on_disk):
    output = on_disk
    (tmp_path / "out").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=100k", "none", tmp_path / "out"], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        with pytest.raises(smr.ShardmrError, match="no space is left"):
            output.dataset.write(output.url, version=1, max_failures=99, **INLINE)
        subprocess.run(["mount", "-o", "remount,size=10m", tmp_path / "out"], check=True)
        assert output.rerun_and_compare().shards_reused == 1
    finally:
        subprocess.run(["umount", tmp_path / "out"], check=True)


def test_a_script_that_exits_without_waiting_says_so_and_leaves_nothing_running(tmp_path, stock_collector):
    make_shards(tmp_path / "in", [20])
    _, errors = run_script(tmp_path, SLOW + "    smr.read('in').map(slow).submit('out')")
    assert "job.result()" in errors and "interrupted" in cli("status", tmp_path / "out").stdout
