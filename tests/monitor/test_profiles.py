import json
import os
import time
from xml.etree import ElementTree

import pytest
from PIL import Image
from support import cli, make_shards, outlast, upper

import shardmr as smr


def slow(sample):
    time.sleep(0.01)
    return sample


def steps(profile):
    return {span.step.partition(" at ")[0] for span in profile.spans}


def test_a_loop_has_a_lane_a_step_with_shards_and_epochs(tmp_path):
    def slow(sample):
        if next(calls) == 19:
            outlast(started, 2)
        return sample

    dataset = smr.read(make_shards(tmp_path, [5, 5])).repeat(2).map(upper).map(slow, 2).prefetch(2)
    calls, started = iter(range(20)), time.monotonic()
    with smr.profile() as profile:
        found = list(dataset)
    assert len(found) == 20 and steps(profile) == {"open", "read", "map(upper", "map(slow", "wait", "train"}
    own = [span for span in profile.spans if "slow" in span.step]
    assert {(span.shard, span.epoch) for span in own} == {(f"in-00{n}.tar", epoch) for n in (0, 1) for epoch in (0, 1)}
    assert sum(span.items for span in own) == 20 and "slow" in profile.bottleneck
    assert "num_parallel_calls" in str(profile).splitlines()[-1]
    count = len(profile.spans)
    assert list(smr.range(3)) and len(profile.spans) == count


def test_slow_training_is_named_as_the_bottleneck():
    with smr.profile() as profile:
        numbers, started = smr.range(10), time.monotonic()
        for n in numbers:
            if n == 8:
                outlast(started, 20)
    assert profile.bottleneck == "train"


def test_spans_come_back_from_dask_workers_and_their_children(tmp_path, client):
    with smr.profile() as profile:
        smr.read(make_shards(tmp_path / "in", [20, 20])).map(slow).write(tmp_path / "out", client=client)
    assert steps(profile) >= {"open", "map(slow", "encode", "write"} and "pool=" in profile.table()
    assert len({span.process for span in profile.spans}) > 1
    assert not any(span.process.endswith(f":{os.getpid()}") for span in profile.spans)


def test_a_loader_shows_its_workers(tmp_path):
    with smr.profile() as profile:
        assert len(list(smr.read(make_shards(tmp_path, [40])).map(slow).loader(4, workers=1, format="numpy"))) == 10
    assert steps(profile) >= {"read", "map(slow", "wait", "train"} and "workers=" in profile.table()


def test_every_form_is_saved_and_text_is_escaped(tmp_path):
    with smr.profile() as profile, profile.span("<mine> & yours", shard="<a>"):
        list(smr.range(5).map(slow))
    for suffix in ("svg", "png", "json", "txt"):
        profile.save(tmp_path / f"p.{suffix}", annotate=True)
    assert {"<mine> & yours", "epoch 0, <a>"} <= set(ElementTree.parse(tmp_path / "p.svg").getroot().itertext())
    assert len(Image.open(tmp_path / "p.png").getcolors(10**6)) > 5
    events = json.loads((tmp_path / "p.json").read_text())["traceEvents"]
    assert sum(event["dur"] for event in events if "slow" in event["name"]) >= 50_000
    with pytest.raises(smr.ShardmrError, match="svg"):
        profile.save(tmp_path / "p.pdf")


def test_a_command_takes_a_profile(tmp_path):
    run = cli("shuffle", make_shards(tmp_path / "in", [5]), "-o", tmp_path / "out", "--profile", tmp_path / "p.svg")
    assert "Bottleneck" in run.stderr and "write" in (tmp_path / "p.svg").read_text()
