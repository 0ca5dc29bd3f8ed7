"""What a release computed stays as it was: users' saved states and finished jobs depend on it."""

import json
import sys
import tarfile
from pathlib import Path

import pytest
from released_cases import DRAWS, JOBS, JOBS_OF_PYTHON_3_11, ORDERS, digest, run_job

FIXTURES = Path(__file__).with_name("fixtures") / "v1"
DIGESTS = json.loads((FIXTURES / "digests.json").read_text())
ALL_JOBS = [*JOBS, *(JOBS_OF_PYTHON_3_11 if sys.version_info[:2] == (3, 11) else ())]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    with tarfile.open(FIXTURES / "finished-jobs.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("finished"), filter="data")
    return folder


@pytest.fixture
def finished_jobs(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)


@pytest.mark.parametrize("name", ORDERS)
def test_a_loader_has_the_released_order_and_state(name, tmp_path):
    assert digest(ORDERS[name](tmp_path)) == DIGESTS[name]


@pytest.mark.parametrize("name", DRAWS)
def test_random_draws_are_the_released_ones(name, tmp_path):
    assert digest(DRAWS[name](tmp_path)) == DIGESTS[name]


@pytest.mark.parametrize("name", ALL_JOBS)
def test_a_job_that_a_release_finished_is_reused(name, finished_jobs):
    report = run_job(name)
    assert (report.reasons, report.shards_run) == ({}, 0) and report.shards_reused
