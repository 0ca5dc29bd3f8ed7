"""Which rank a process is, and loops that count their own batches."""

import sys
from itertools import islice

import pytest
from support import make_shards

import shardmr as smr
from shardmr.loader import rank_discovery


def test_taking_exactly_len_batches_never_gives_an_empty_pass(tmp_path):
    loader = smr.read(make_shards(tmp_path, [24])).loader(8, workers=0, format="numpy")
    assert [len(list(islice(loader, len(loader)))) for _ in range(3)] == [3, 3, 3] and loader.epoch == 2


@pytest.mark.parametrize(
    "variables, rank, cores",
    [
        ({"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, (0, 8), 4),
        ({"SLURM_STEP_ID": "0", "SLURM_PROCID": "5", "SLURM_CPUS_PER_TASK": "3"}, (5, 8), 3),
        ({"SLURM_PROCID": "0"}, (0, 1), 16),
        (
            {"SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "RANK": "3", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"},
            (3, 4),
            8,
        ),
    ],
)
def test_srun_gives_the_rank_and_its_cores_and_a_batch_script_does_not(monkeypatch, variables, rank, cores):
    monkeypatch.delitem(sys.modules, "distributed", raising=False)
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", **variables}.items():
        monkeypatch.setenv(name, value)
    assert (rank_discovery.resolve(None, None), rank_discovery.own_cores(16)) == (rank, cores)


def test_a_rank_that_lightning_has_started_may_make_its_loader_before_it_knows_its_rank(monkeypatch, tmp_path):
    for name, value in {"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    dataset = smr.read(make_shards(tmp_path, [24]))
    loader, stream, _ = dataset.loader(4), dataset.stream(4), dataset.to_torch()
    with pytest.raises(smr.ShardmrError, match="does not know its rank yet"):
        len(loader)
    monkeypatch.setenv("RANK", "1")
    assert len(loader) == 3 and "rank 1 of 2" in repr(stream)
