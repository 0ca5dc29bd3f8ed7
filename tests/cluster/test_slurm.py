"""The files in cluster/ on a real Slurm, which `make test-slurm` starts."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml
from support import INLINE, ROOT, cli, until

import shardmr as smr

pytestmark = [pytest.mark.slow, pytest.mark.skipif("TESTS_SLURM" not in os.environ, reason="see `make test-slurm`")]

JOB = """
import os, sys, time, shardmr as smr

def slow(sample):
    while os.path.exists("hold") and int(sample["cls"]) >= 8:
        time.sleep(0.1)
    time.sleep(float(os.environ.get("SECONDS_EACH", 0)))
    return sample

if __name__ == "__main__":
    print(smr.read("in").map(slow).write("out"))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDMR_HOST", "127.0.0.1")
    smr.from_items([{"cls": n} for n in range(24)], samples_per_shard=1).write("in", **INLINE)
    (tmp_path / "job.py").write_text(JOB)
    yield tmp_path
    slurm("scancel", "--me")
    until(lambda: not slurm("squeue", "-h"))


def slurm(*command):
    return subprocess.check_output(list(map(str, command)), text=True).strip()


def submitted(*arguments):
    return slurm("sbatch", "--parsable", *arguments)


def ending_of(id):
    until(lambda: not slurm("squeue", "-h", "-j", id), 150)
    return set(re.findall(r"JobState=(\w+)", slurm("scontrol", "show", "job", id)))


def is_whole():
    return [int(sample["cls"]) for sample in smr.read("out")] == [*range(24)]


def held_job(folder):
    (folder / "hold").touch()
    id = submitted("--nodes", 2, "--cpus-per-task", 2, ROOT / "cluster/job.sbatch", "python", "job.py")
    until(lambda: list(folder.glob("out/*.tar")))
    return id


def test_a_whole_job_in_one_allocation_has_a_clean_log(folder):
    id = submitted("--nodes", 2, ROOT / "cluster/job.sbatch", "python", "job.py")
    assert ending_of(id) == {"COMPLETED"} and is_whole()
    log = (folder / f"slurm-{id}.out").read_text()
    assert "Traceback" not in log and not list(folder.glob("scheduler-*")), log


def test_an_allocation_ends_when_its_workers_are_killed(folder):
    id = held_job(folder)
    slurm("scancel", "--signal", "KILL", f"{id}.0")
    assert ending_of(id) == {"FAILED"} and "Submit it again" in (folder / f"slurm-{id}.out").read_text()


def test_a_job_resumes_after_pre_emption(folder):
    id = held_job(folder)
    assert ending_of(submitted("--partition", "urgent", "--nodes", 2, "--exclusive", "--wrap", "rm hold")) == {
        "COMPLETED"
    }
    slurm("scontrol", "update", f"job={id}", "starttime=now")  # Slurm would wait two minutes
    assert ending_of(id) == {"COMPLETED"} and is_whole()
    assert re.search(r"and [1-9]\d* reused", (folder / f"slurm-{id}.out").read_text())


def test_an_array_is_finished_by_the_tasks_that_status_names(folder):
    command = ROOT / "cluster/array.sbatch", 6, "shardmr", "map", "in", "-o", "out", "--fn", "job.py:slow"
    assert ending_of(submitted("--array", "0,3", *command)) == {"COMPLETED"}
    missing = json.loads(cli("status", "out", "--json").stdout)["tasks"]["missing"]
    assert missing == "1-2,4-5" and ending_of(submitted("--array", missing, *command)) == {"COMPLETED"} and is_whole()


def on_batch_jobs(folder, lifetime, seconds=0, **options):
    spec = yaml.safe_load((ROOT / "cluster/slurm.yaml").read_text())
    spec["options"] |= {"cores": 2, "processes": 2, "memory": "4GB", **options}
    spec["options"]["worker_extra_args"] = ["--lifetime", lifetime, "--lifetime-stagger", "1s", "--host", "127.0.0.1"]
    spec["options"]["scheduler_options"] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    spec["adapt"]["maximum_jobs"] = 1
    spec["dask"] = {"distributed": {"deploy": {"lost-worker-timeout": "2s"}}}
    (folder / "cluster.yaml").write_text(yaml.safe_dump(spec))
    env = {**os.environ, "SHARDMR_CLUSTER": "cluster.yaml", "SECONDS_EACH": str(seconds)}
    return subprocess.Popen([sys.executable, "job.py"], env=env, stderr=subprocess.PIPE, text=True)


def test_batch_jobs_are_replaced_when_they_are_cancelled_and_at_their_lifetime(folder):
    job = on_batch_jobs(folder, "10s", 1.5)
    until(lambda: list(folder.glob("out/*.tar")))
    slurm("scancel", "--me")
    errors = job.communicate(timeout=200)[1]
    assert job.returncode == 0 and is_whole() and len(list(folder.glob("slurm-logs/*.err"))) >= 3, errors


def test_a_job_whose_workers_cannot_start_ends_with_an_error(folder):
    job = on_batch_jobs(folder, "1h", job_script_prologue=["exit 1"])
    assert "end before their workers join" in job.communicate(timeout=200)[1] and job.returncode


def test_ranks_under_srun_share_an_epoch():
    source = "import shardmr as smr; print(*(n for own in smr.read('in').decode().loader(4, format='numpy') for n in own['cls']))"
    ranks = slurm("srun", "--nodes", 2, "python", "-c", source).splitlines()
    assert len(ranks) == 2 and sorted(int(n) for rank in ranks for n in rank.split()) == [*range(24)]
