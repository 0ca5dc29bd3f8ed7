import copy
import os
import shutil
import signal
import threading
import time

import psutil
import pytest
import torch
from servers import plain_cluster
from support import INLINE, ROOT, children, first_time, make_shards, until

import shardmr as smr


def fit(sabotage=lambda context, step: None):
    def train_fn(context):
        torch.manual_seed(context.rank)
        layers = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
        model = torch.nn.parallel.DistributedDataParallel(layers.to(context.device))
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        loader = context.loader(3, workers=0)
        seen = context.restore(model=model, optimizer=optimizer).get("seen", [])
        while loader.epoch < 2:
            for (labels,) in loader:
                sabotage(context, len(seen))
                inputs = labels[:, None] / 50
                loss = (model(inputs) - 2 * inputs).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                everyone = [None] * context.world_size
                torch.distributed.all_gather_object(everyone, labels.tolist())
                seen.append([label for part in everyone for label in part])
                context.report(step=len(seen), loss=loss)
                if len(seen) % 3 == 0:
                    context.save(model=model, optimizer=optimizer, seen=seen)
        return seen, [weights.tolist() for weights in model.parameters()]

    return train_fn


def numbers(dataset):
    return dataset.decode().to_tuple("cls")


def expected_steps(dataset):
    loader = dataset.loader(6, workers=0, format="numpy")
    return [labels.tolist() for _ in range(2) for (labels,) in loader]


def test_two_gloo_ranks_on_uneven_shards_end_with_the_same_weights_though_one_is_killed(tmp_path):
    def kill_once(context, step):
        if context.rank == 1 and step == 10 and first_time(tmp_path / "killed"):
            sockets = psutil.Process().net_connections() + psutil.Process(os.getppid()).net_connections()
            (tmp_path / "killed").write_text(" ".join({socket.laddr.ip for socket in sockets}))
            os.kill(os.getpid(), signal.SIGKILL)

    dataset = numbers(smr.read(make_shards(tmp_path / "in", [31, 0, 2, 12])))
    before = children()
    calm = smr.train(fit(), dataset, ranks=2, checkpoint=tmp_path / "calm")
    stormy = smr.train(fit(kill_once), dataset, ranks=2, checkpoint=tmp_path / "stormy")
    assert calm.results[0] == calm.results[1] and calm.result[0] == expected_steps(dataset)
    assert stormy.results == calm.results and (calm.restarts, stormy.restarts) == (0, 1)
    assert [metrics["step"] for metrics in calm.metrics if metrics["rank"] == 1] == list(range(1, 15))
    assert [metrics["step"] for metrics in stormy.metrics if metrics["rank"] == 0] == [*range(1, 11), *range(10, 15)]
    assert set((tmp_path / "killed").read_text().split()) <= {"127.0.0.1", "::ffff:127.0.0.1"} and children() <= before


def test_training_goes_on_with_fewer_ranks_when_a_worker_is_gone(tmp_path):
    def kill_worker(context, step):
        if context.rank == 1 and step == 4:
            (tmp_path / "victim").write_text(str(os.getppid()))
            time.sleep(60)

    dataset = numbers(smr.read(make_shards(tmp_path / "in", [30, 15])))
    with plain_cluster(tmp_path, 2) as client:

        def retire():
            pid = int(until(lambda: (tmp_path / "victim").exists() and (tmp_path / "victim").read_text(), 120))
            (address,) = (address for address, found in client.run(os.getpid).items() if found == pid)
            client.retire_workers([address])

        threading.Thread(target=retire, daemon=True).start()
        report = smr.train(
            fit(kill_worker), dataset, ranks=2, client=client, checkpoint=tmp_path / "run", worker_timeout=1
        )
    assert (len(report.results), report.restarts) == (1, 1) and report.result[0] == expected_steps(dataset)


@pytest.mark.parametrize("busy", [0, 1])
def test_a_rank_goes_to_an_idle_worker(client, busy):
    from distributed import Event

    gate = Event(f"busy-{busy}", client)
    held = client.submit(gate.wait, 120, workers=[sorted(client.nthreads())[busy]], pure=False)
    try:
        until(lambda: any(client.processing().values()))
        assert smr.train(lambda context: context.rank, smr.range(1), client=client).results == [0]
        assert not held.done()
    finally:
        gate.set()
        held.result()


def test_ranks_do_not_starve_the_job_that_feeds_them(tmp_path, client):
    def gated(sample):
        time.sleep(0 if (tmp_path / "training").exists() else 0.3)
        return sample

    def train_fn(context):
        if first_time(tmp_path / "training"):
            assert len(list(tmp_path.glob("out/*.tar"))) < 200
        return sum(len(labels) for (labels,) in context.loader(2, workers=0))

    job = smr.read(make_shards(tmp_path / "in", [1] * 200)).map(gated).submit(tmp_path / "out", client=client)
    assert smr.train(train_fn, numbers(job.dataset), ranks=2, client=client, max_restarts=0).results == [100, 100]
    assert job.result().written == 200


def test_the_first_error_is_reported_once_restarts_are_spent(tmp_path, client):
    def train_fn(context):
        if context.rank == 1:
            raise LookupError(f"try {context.restarts}")
        torch.distributed.barrier()

    with pytest.raises(smr.ShardmrError, match=r"(?s)Rank 1 failed: LookupError: try 1.*max_restarts=1") as caught:
        smr.train(train_fn, smr.from_items([1]), ranks=2, client=client, max_restarts=1)
    assert isinstance(caught.value.__cause__, LookupError)


def test_gpus_that_no_worker_has_fail_with_that_reason(client):
    with pytest.raises(smr.ShardmrError, match="this machine has"):
        smr.train(print, smr.from_items([1]), ranks=99, gpus_per_rank=1)
    with pytest.raises(smr.ShardmrError, match=r"room for 0 of 1 rank.*GPU"):
        smr.train(print, smr.from_items([1]), gpus_per_rank=1, client=client, worker_timeout=0.5)


def test_inline_training_resumes_from_a_checkpoint_on_s3(tmp_path, bucket):
    def stop(context, step):
        assert step < 7

    dataset = numbers(smr.read(make_shards(tmp_path / "in", [20])))
    options = {"checkpoint": f"{bucket.url}/run", "storage_options": bucket.options, **INLINE}
    with pytest.raises(smr.ShardmrError, match="AssertionError"):
        smr.train(fit(stop), dataset, **options)
    resumed = smr.train(fit(), dataset, **options)
    assert resumed.metrics[0]["step"] == 7 and resumed.result == smr.train(fit(), dataset, **INLINE).result


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(smr.ShardmrError, match="where cannot go in a checkpoint"):
        smr.train(lambda context: context.save(where=tmp_path), smr.from_items([1]), checkpoint=tmp_path, **INLINE)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_rank_uses_nccl():
    def train_fn(context):
        return torch.distributed.get_backend(), next(iter(context.loader(1))).device.type

    assert smr.train(train_fn, smr.from_items([1]), gpus_per_rank=1).result == ("nccl", "cuda")


def sharded_fit(context):
    """One step of a sharded model after restoring. The plain model beside it is the oracle."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(6.0).reshape(2, 3)).square().mean().backward()
        optimizer.step()

    torch.manual_seed(0)
    plain = torch.nn.Linear(3, 5)
    model = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh("cpu", (context.world_size,)))
    optimizer, plain_optimizer = (torch.optim.Adam(each.parameters(), 0.1) for each in (model, plain))
    steps = context.restore(model=model, optimizer=optimizer).get("steps", 0) + 1
    step(model, optimizer)
    context.save(model=model, optimizer=optimizer, steps=steps)
    for _ in range(steps):
        step(plain, plain_optimizer)
    return steps, torch.allclose(model.weight.full_tensor(), plain.weight, atol=1e-6)


def test_a_sharded_model_and_its_optimizer_resume_on_another_number_of_ranks(tmp_path, client):
    for steps, ranks in enumerate([2, 1, 2], 1):
        report = smr.train(sharded_fit, smr.range(8), ranks=ranks, client=client, checkpoint=tmp_path, max_restarts=0)
        assert report.results == [(steps, True)] * ranks


def fit_by_rank(context):
    import torch

    stage, norm = torch.nn.Linear(1, 1, bias=False), torch.nn.BatchNorm1d(1)
    if not (saved := context.restore(stage=stage, norm=norm)):
        torch.nn.init.constant_(stage.weight, context.rank + 1), norm.running_mean.fill_(context.rank + 3)
        context.save(stage=stage, norm=norm, rank=context.rank)
    return saved, stage.weight.item(), norm.running_mean.item()


def test_a_checkpoint_keeps_what_differs_between_ranks(tmp_path, client):
    options = {
        "client": client,
        "checkpoint": shutil.copytree(ROOT / "tests/fixtures/v3/checkpoint-2", tmp_path / "run"),
    }
    assert smr.train(fit_by_rank, smr.range(8), ranks=2, **options).results == [
        ({"rank": 0}, 1, 3),
        ({"rank": 1}, 2, 4),
    ]
    with pytest.raises(smr.ShardmrError, match="stage differs between its 2 ranks"):
        smr.train(fit_by_rank, smr.range(8), **options | INLINE)
    (tmp_path / "run/checkpoint.pt").unlink()
    smr.train(fit_by_rank, smr.range(8), ranks=2, **options)
    saved, pinned = (
        torch.load(folder / "checkpoint.pt") for folder in (tmp_path / "run", ROOT / "tests/fixtures/v3/checkpoint-2")
    )
    assert str(saved["ranks"]) == str(pinned["ranks"])
