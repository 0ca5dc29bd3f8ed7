"""Each command here is another process than the one that runs the job."""

import json
import os

import pytest
from support import INLINE, cli, make_shards, start_script, until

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


@pytest.fixture
def run(tmp_path, client):
    def run(command, *arguments, **options):
        return cli(command, "--scheduler", client.scheduler.address, *arguments, cwd=tmp_path, **options).stdout

    return run


def test_a_detached_script_is_listed_followed_cancelled_and_resumed(tmp_path, client, run):
    def its_job(script):
        return next((job for job in json.loads(run("jobs", "--json")) if job.get("script") == script), {})

    make_shards(tmp_path / "in", [2, 2, 2])
    (tmp_path / "job.py").write_text(GATED)
    script = run("submit", "job.py", "--detach", "--", "--flag").strip()
    until(lambda: its_job(script).get("shards_done") == 2)
    first = smr.attach(script, client=client)
    assert "starting ['--flag']" in run("logs", script) and "4 written" in run("status", script[:6])
    assert "cancelled" in run("cancel", script) and "cancelled" in run("status", script, "--wait", status=1)

    script = run("submit", "job.py", "--detach").strip()
    job = smr.attach(script, client=client)
    assert job.status().state == "running" and job.id in run("jobs")
    for act in (first.cancel, first.status, first.result, smr.attach(first.id, client=client).cancel):
        with pytest.raises(smr.ShardmrError, match=f"{first.id} is over.*{job.id}"):
            act()
    (tmp_path / "gate").touch()
    report = job.result()
    assert (report.written, report.shards_reused, report.dataset.count()) == (6, 2, 6)
    assert "1 shard run" in run("logs", job.id, "--follow")
    assert "no jobs" in cli("logs", "abcdef", "--scheduler", client.scheduler.address, status=1).stderr

    assert smr.attach(run("submit", "job.py", "--detach").strip(), client=client).result().shards_reused == 3


def test_cancel_stops_the_job_of_a_script_that_is_training(tmp_path, client, run):
    make_shards(tmp_path / "in", [2, 2, 2])
    training = """
job = smr.read("in").map(wait).submit("out")
for sample in job.dataset:
    open("training", "w")
"""
    (tmp_path / "job.py").write_text(GATED.rpartition("print(")[0] + training)
    script = run("submit", "job.py", "--detach").strip()
    until((tmp_path / "training").exists)
    assert "cancelled" in run("cancel", script)
    assert smr.attach(tmp_path / "out").status().state == "interrupted"


def test_a_script_gets_the_submitters_patience_and_cancel_does_not_hide_its_failure(tmp_path, run):
    (tmp_path / "job.py").write_text("import os, sys\nsys.exit(os.environ['SHARDMR_WORKER_TIMEOUT'])")
    script = run("submit", "job.py", "--detach", "--worker-timeout", 7).strip()
    assert run("logs", script, "--follow", status=1) == "7.0\n" and "failed" in run("cancel", script)


def test_submit_takes_neighbours_along_and_exits_with_the_scripts_status(tmp_path):
    for folder in ("code/bare", "temporary"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "code/bare/values.py").write_text("STATUS = 3")
    (tmp_path / "code/helper.py").write_text("from bare.values import STATUS")
    (tmp_path / "code/real.py").write_text("import helper, sys\nprint('hello')\nsys.exit(helper.STATUS)")
    (tmp_path / "job.py").symlink_to("code/real.py")
    done = cli("submit", tmp_path / "job.py", status=3, env={**os.environ, "TMPDIR": str(tmp_path / "temporary")})
    assert done.stdout == "hello\n" and "a local cluster" in done.stderr
    assert not list(tmp_path.glob("temporary/shardmr-script-*"))
    assert "after --" in cli("submit", tmp_path / "job.py", "-seed", 3, status=2).stderr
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


def test_an_output_folder_wins_over_an_id_of_the_same_name(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    smr.read(make_shards(tmp_path / "in", [2])).write("1024", **INLINE)
    assert smr.attach("1024", client=client).result().written == 2
