"""The loader inside Lightning and Accelerate, on two real ranks."""

import json
import os
import socket
import sys
from itertools import islice

import pytest
from support import held_before_its_last_shard, make_shards, start_script

import shardmr as smr
from shardmr.loader import rank_discovery

LIGHTNING = """
    import json, lightning, torch
    train = smr.read("in").decode().to_tuple("cls").loader(4, workers=0)  # before there is a process group
    val = smr.read("in").decode().to_tuple("cls").loader(4, workers=0, shuffle=False, drop_last=False)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.trained, self.validated = torch.nn.Linear(1, 1), [], []
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)
        def training_step(self, batch, _):
            self.trained.append(batch[0].tolist())
            return self.layer(batch[0].float()[:, None]).sum()
        def on_validation_epoch_start(self):
            self.validated.append([])
        def validation_step(self, batch, _):
            self.validated[-1] += batch[0].tolist()

    def fit(path, **options):
        model = Model()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet, **options)
        trainer.fit(model, train, val, ckpt_path=path)
        return model

    first = fit(None, callbacks=[lightning.pytorch.callbacks.ModelCheckpoint("saved", every_n_train_steps=3, save_top_k=-1)])
    resumed = fit("saved/epoch=1-step=9.ckpt", enable_checkpointing=False)
    print(json.dumps([first.trained, first.validated, resumed.trained]))
"""

ACCELERATE = """
    import json, accelerate, torch
    data = smr.read("in").decode().to_tuple("cls")
    accelerator = accelerate.Accelerator(cpu=True)
    train = accelerator.prepare(data.loader(4, workers=0))
    seen = []
    for batch in train:
        seen.append(batch[0].tolist())
        if train.step == 2:
            accelerator.save_state("saved")
    accelerator.wait_for_everyone()
    accelerator.load_state("saved")
    resumed = [batch[0].tolist() for batch in train]
    accelerator.load_state("saved")
    skipped = [batch[0].tolist() for batch in accelerate.skip_first_batches(train, 2)]
    val = accelerator.prepare(data.loader(4, workers=0, shuffle=False, drop_last=False, pad_last=True))
    gathered = [n for batch in val for n in accelerator.gather_for_metrics(batch[0]).tolist()]
    stock = accelerator.prepare(torch.utils.data.DataLoader(data.to_torch(), batch_size=5))
    print(json.dumps([seen, resumed, skipped, gathered, [n for batch in stock for n in batch[0].tolist()]]))
    accelerator.end_training()  # gloo's threads can abort a process that exits with its group open
"""


def on_two_ranks(folder, source):
    make_shards(folder / "in", [20, 30])
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0", "OMP_NUM_THREADS": "1", **os.environ}
    ranks = [start_script(folder, source, env={**shared, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        outputs = [rank.communicate(timeout=200) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    return zip(*(json.loads(out.splitlines()[-1]) for out, _ in outputs), strict=True)


def test_lightning_trains_validates_and_resumes_mid_epoch(tmp_path):
    trained, validated, resumed = on_two_ranks(tmp_path, LIGHTNING)
    for epoch in (slice(0, 6), slice(6, 12)):
        assert len({n for rank in trained for batch in rank[epoch] for n in batch}) == 48
    assert [sorted(first + second) for first, second in zip(*validated, strict=True)] == [
        [*range(16)],
        *[[*range(50)]] * 2,
    ]
    assert list(resumed) == [rank[9:] for rank in trained]


def test_accelerate_saves_skips_and_gathers(tmp_path):
    seen, resumed, skipped, gathered, stock = on_two_ranks(tmp_path, ACCELERATE)
    assert len({n for rank in seen for batch in rank for n in batch}) == 48
    assert list(resumed) == list(skipped) == [rank[2:] for rank in seen]
    assert gathered[0] == list(range(50)) == sorted(stock[0] + stock[1])


def test_a_batch_that_lightning_has_only_prefetched_is_not_saved(tmp_path):
    from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
    from lightning.pytorch.utilities import CombinedLoader

    with held_before_its_last_shard(smr.from_items([{"cls": 0}] * 60, samples_per_shard=10), tmp_path, 6) as running:
        loader, fetcher = running.loader(2, workers=0), _PrefetchDataFetcher()
        fetcher.setup(CombinedLoader(loader))
        assert len(list(islice(fetcher, 3))) == 3 and (loader.step, loader.state_dict()["step"]) == (4, 3)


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
