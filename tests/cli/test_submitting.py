"""Each command here is another process than the one that runs the job."""

import json

import pytest
from support import cli, make_shards, start_script, until

import shardmr as smr

GATED = """
import os, sys, time
import shardmr as smr
gate = os.path.abspath("gate")

def wait(sample):
    while sample["cls"] == b"5" and not os.path.exists(gate):
        time.sleep(0.05)
    return sample

print("starting", sys.argv[1:])
print(smr.read("in").map(wait).write("out"))
"""


def test_a_detached_script_is_listed_followed_cancelled_and_resumed(tmp_path, client):
    def run(*arguments, **options):
        return cli(
            *arguments[:1], "--scheduler", client.scheduler.address, *arguments[1:], cwd=tmp_path, **options
        ).stdout

    def its_job(script):
        return next((job for job in json.loads(run("jobs", "--json")) if job.get("script") == script), {})

    make_shards(tmp_path / "in", [2, 2, 2])
    (tmp_path / "job.py").write_text(GATED)
    script = run("submit", "job.py", "--detach", "--", "--flag").strip()
    until(lambda: its_job(script).get("shards_done") == 2)
    assert "starting ['--flag']" in run("logs", script) and "4 written" in run("status", script[:6])
    assert "cancelled" in run("cancel", script) and "cancelled" in run("status", script, "--wait", status=1)

    script = run("submit", "job.py", "--detach").strip()
    job = smr.attach(script, client=client)
    assert job.status().state == "running" and job.id in run("jobs")
    (tmp_path / "gate").touch()
    report = job.result()
    assert (report.written, report.shards_reused, report.dataset.count()) == (6, 2, 6)
    assert "1 shard run" in run("logs", job.id, "--follow")
    assert "no jobs" in cli("logs", "abcdef", "--scheduler", client.scheduler.address, status=1).stderr


def test_submit_takes_neighbours_along_and_exits_with_the_scripts_status(tmp_path):
    (tmp_path / "helper.py").write_text("STATUS = 3")
    (tmp_path / "job.py").write_text("import helper, sys\nprint('hello')\nsys.exit(helper.STATUS)")
    assert cli("submit", tmp_path / "job.py", status=3).stdout == "hello\n"
    assert "scheduler" in cli("submit", tmp_path / "job.py", "--detach", status=1).stderr


def test_a_job_is_cancelled_through_its_folder_alone(tmp_path):
    make_shards(tmp_path / "in", [2, 2, 2])
    process = start_script(tmp_path, GATED)
    until((tmp_path / "out/.shardmr/in-000.tar.json").exists)
    assert "cancelled" in cli("cancel", tmp_path / "out").stdout
    assert "cancelled" in process.communicate(timeout=60)[1]
    with pytest.raises(smr.ShardmrError, match="cancelled"):
        smr.attach(tmp_path / "out").result()
    (tmp_path / "gate").touch()
    assert "6 written" in start_script(tmp_path, GATED).communicate(timeout=60)[0]
    cli("status", tmp_path / "out", "--wait")
