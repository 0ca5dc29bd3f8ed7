"""Each trainer stops on two real ranks in the middle of an epoch, and goes on with one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import make_shards

SAVED, STEPS, SAMPLES = 5, 14, 70


def on_ranks(folder, count, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
    ranks = []
    for rank in map(str, range(count)):
        env = {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            **({**shared, "RANK": rank, "LOCAL_RANK": rank} if count > 1 else {}),
        }
        with open(folder / f"{rank}.log", "w") as log:
            command = [sys.executable, Path(__file__).with_name("runs.py"), *arguments]
            ranks.append(subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log))
    try:
        codes = [rank.wait(220) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    logs = [(folder / f"{rank}.log").read_text() for rank in range(count)]
    assert not any(codes), "\n".join(log[-3000:] for log in logs)
    return [json.loads(next(line for line in log.splitlines() if line.startswith('{"'))) for log in logs]


@pytest.mark.timeout(480)
@pytest.mark.parametrize("frameworks", [("lightning", "dcp"), ("accelerate", "transformers")], ids="+".join)
def test_every_optimiser_step_has_the_same_samples_and_evaluation_sees_each_once(tmp_path, frameworks):
    make_shards(tmp_path / "in", [30, 40])
    first, (resumed,) = on_ranks(tmp_path, 2, *frameworks, "first"), on_ranks(tmp_path, 1, *frameworks, "resumed")
    for name in first[0]:
        found = [rank[name]["found"] for rank in first]
        if "evaluation" in name:
            assert sorted(found[0] + found[1]) == [*range(SAMPLES)], name
            assert name not in resumed or sorted(resumed[name]["found"]) == [*range(SAMPLES)], name
            continue
        steps = [sorted(one + other) for one, other in zip(*found, strict=True)]
        assert len(steps) == STEPS and list(map(sorted, resumed[name]["found"])) == steps[SAVED:], name
        if "packed" not in name:
            assert "stream" in name or len({n for step in steps[:8] for n in step}) == 64, name
            assert resumed[name]["ran"] <= 8 * (STEPS - SAVED + 1), f"{name} was replayed"
