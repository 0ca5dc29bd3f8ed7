"""A stream with real ranks, a running job, a cluster, images and the device stage."""

import json
import os
import signal
import subprocess
import sys
from itertools import islice

import numpy as np
import psutil
import pytest
import stored_streams
from stream_support import key_list, keys, states, stored
from support import INLINE, encoded, first_time, held_before_its_last_shard, photo, until

import shardmr as smr

SCRIPT = """
import json, os, sys, time
import numpy as np, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
import shardmr as smr

def rows():
    def tokens(sample):
        return {"ids.npy": np.arange(1 // (int(sample["cls"]) != 33) + int(sample["cls"]) % 9) + 10 * int(sample["cls"])}
    both = smr.mix({"a": smr.read("a").filter(lambda sample: int(sample["cls"]) % 10 < 4), "b": smr.from_table("b")}, [2, 1])
    return both.map(tokens).pack_sequences("ids.npy", 16).to_tuple("ids.npy")

if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    stream = rows().stream(6 // world, steps=40, lanes=6, workers=int(world == 3), on_error="skip")
    if world == 2:
        stream.load_state_dict(json.load(open("state.json")))
    for (ids,) in stream:
        step = [None] * world
        dist.all_gather_object(step, ids.tolist())
        if not rank:
            print(json.dumps([stream.step, step]), file=open("steps", "a"), flush=True)
            if stream.step == 15:
                json.dump(stream.state_dict(), open("state.json", "w"))
        if stream.step == 18 and world == 3:
            open("waiting", "w").close()
            time.sleep(100)
    dcp.save({"stream": stream}, checkpoint_id="checkpoint")
    again = rows().stream(1)
    dcp.load({"stream": again}, checkpoint_id="checkpoint")
    json.dump([stream.seen, again.seen, [own.key for own in stream.failures]], open(f"end{rank}.json", "w"))
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("counted", [True])  # as in the ranks' own processes
def test_rank_0_alone_saves_for_three_and_after_a_kill_two_go_on(tmp_path, monkeypatch, counted):
    stored("tar", tmp_path / "a", [40] * 5), stored("parquet", tmp_path / "b", [90, 30])
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)

    def torchrun(ranks):
        where = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *where, "train.py"]
        return subprocess.Popen(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})

    first = torchrun(3)
    until(lambda: os.path.exists("waiting") or first.poll() is not None, 90)
    for process in [*psutil.Process(first.pid).children(), first]:
        process.send_signal(signal.SIGKILL)
    assert first.wait() and not torchrun(2).wait(90)
    exec(SCRIPT, script := {"__name__": "oracle"})
    whole = script["rows"]().stream(6, steps=40, lanes=6, workers=0, on_error="skip")
    expected = [ids.tolist() for (ids,) in whole]
    steps = list(map(json.loads, (tmp_path / "steps").read_text().splitlines()))
    assert [number for number, _ in steps][-25:] == list(range(16, 41))
    assert all(
        [row for rows in zip(*ranks, strict=True) for row in rows] == expected[number - 1] for number, ranks in steps
    )
    for rank in range(2):
        seen, loaded, failed = json.loads((tmp_path / f"end{rank}.json").read_text())
        assert seen == loaded == whole.seen and set(failed) <= {"33"}


def test_a_rank_that_is_slow_to_say_catches_up_after_a_resume(tmp_path, monkeypatch):
    import torch.distributed as dist

    from shardmr.loader.stream import notes, stream

    store = dist.HashStore()
    monkeypatch.setattr(stream, "group_store", lambda: store)
    monkeypatch.setattr(notes, "_WAIT_SECONDS", 0)
    data = stored("tar", tmp_path / "data", [100] * 3).filter(lambda sample: int(sample["cls"]) % 3)
    streams = [data.stream(3, rank=rank, world_size=3, lanes=6, workers=0, collate=key_list) for rank in range(3)]
    for own, steps in zip(streams, (9, 4, 0), strict=True):
        list(islice(own, steps))
    assert keys(data, 10, 5, 2, streams[0].state_dict())[0] == keys(data, 181, 1, lanes=6)[0][81:]


def test_it_follows_a_running_job(tmp_path):
    items = smr.from_items([{"cls": n} for n in range(240)], samples_per_shard=20)
    with held_before_its_last_shard(items, tmp_path / "out", 12) as live:
        first, streams = keys(live, 10, 2, 2, lanes=4)
        state = states(streams)
    found = first + keys(smr.read(tmp_path / "out"), 20, 10, 1, state)[0]
    assert sorted(map(int, found)) == list(range(240)) and found == keys(live, 240, 1, lanes=4)[0]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_images_get_the_same_draws_in_any_workers_and_on_the_device(on_error, client, tmp_path):
    from shardmr.device import RandomHorizontalFlip

    photos = smr.from_items([{"jpg": encoded(photo(40, 50, n)), "cls": n} for n in range(12)]).write(
        tmp_path / "a", **INLINE
    )
    data = photos.dataset.map(smr.image.RandomResizedCrop(16)).decode().to_tuple("jpg cls")

    def batches(workers, state=None):
        stream = data.stream(
            4, 5, workers=workers, lanes=2, on_device=[RandomHorizontalFlip()], on_error=on_error, on_batch=mixed_up
        )
        stream.load_state_dict(state or stream.state_dict())
        return [(images.numpy(), stream.state_dict()) for images, _ in stream]

    def mixed_up(batch):
        return batch[0] // 2 + np.random.randint(100), batch[1]

    expected = batches(0)
    assert expected[0][0].shape == (4, 3, 16, 16)
    for found in (batches(2), batches(client), batches(0, expected[1][1])):
        assert all(np.array_equal(own[0], other[0]) for own, other in zip(found[::-1], expected[::-1], strict=False))


def test_a_profile_has_its_reading_its_ops_and_its_waiting(tmp_path):
    data = stored("tar", tmp_path / "data", [50] * 2).filter(bool).decode()
    with smr.profile() as profile:
        list(data.stream(10, 5, workers=1, lanes=2, format="numpy"))
    assert all(name in str(profile) for name in ("read", "filter", "decode", "wait"))


def test_train_keeps_a_streams_position_through_a_restart(tmp_path):
    def train_fn(context):
        stream = context.stream(4, 6, workers=0, lanes=4, collate=list)
        seen = context.restore().get("seen", [])
        for batch in stream:
            seen += [sample["__key__"] for sample in batch]
            if stream.step == 3:
                context.save(seen=seen)
            assert stream.step < 5 or not first_time(tmp_path / "failed")
        return seen

    data = stored("tar", tmp_path / "data", [20] * 2)
    with pytest.raises(smr.ShardmrError, match="Training failed"):
        smr.train(train_fn, data, checkpoint=tmp_path / "run", **INLINE)
    assert smr.train(train_fn, data, checkpoint=tmp_path / "run", **INLINE).result == keys(data, 24, 1, lanes=4)[0]


@pytest.mark.parametrize("name", stored_streams.CASES)
def test_a_state_of_format_1_goes_on_with_the_same_samples(name, tmp_path):
    saved = json.loads(stored_streams.FILE.read_text())[name]
    assert stored_streams.samples_after(name, tmp_path, saved["state"]) == saved["then"]
