"""`async def` functions, wherever a function goes."""

import asyncio
import base64
import functools
import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from servers import serving
from support import INLINE, make_shards, recipe

import shardmr as smr

HERE = {"workers": 0, "format": "numpy"}


class Counting:
    """Each result says how many calls were in flight as it began."""

    def __init__(self):
        self.loop, self.running = asyncio.get_running_loop(), 0

    async def __call__(self, sample):
        assert self.loop is asyncio.get_running_loop()
        self.running += 1
        running = self.running
        await asyncio.sleep(0.05 + 0.01 * (sample["cls"] % 3))
        self.running -= 1
        return {"cls": sample["cls"], "running": running}


@pytest.fixture
def data(tmp_path):
    return smr.read(make_shards(tmp_path / "in", [48])).decode()


def flat(batches):
    return [sample for batch in batches for sample in batch]


@pytest.mark.parametrize(
    "runner", ["loop", "job", "job with a timeout", "cluster", "loader", "stream", "skipping stream"]
)
def test_calls_overlap_up_to_the_bound_and_keep_their_order(data, tmp_path, runner, request):
    mapped = data.map(Counting, 5)
    if "job" in runner or runner == "cluster":
        options = {"client": request.getfixturevalue("client")} if runner == "cluster" else INLINE
        found = list(
            mapped.write(tmp_path / "out", timeout=60 if "timeout" in runner else None, **options).dataset.decode()
        )
    elif "stream" in runner:
        on_error = "skip" if "skipping" in runner else "raise"
        found = flat(mapped.stream(16, steps=3, lanes=1, collate=list, on_error=on_error, workers=1))
    else:
        found = list(mapped) if runner == "loop" else flat(mapped.loader(16, shuffle=False, collate=list, **HERE))
    assert max(sample["running"] for sample in found) == 5
    numbers = [sample["cls"] for sample in found]
    assert (sorted(numbers) if "stream" in runner else numbers) == [*range(48)]
    assert all(int(sample["__key__"][1:]) == sample["cls"] for sample in found)


async def unlucky(sample):
    await asyncio.sleep(600 if sample["cls"] == 7 else 0)
    if sample["cls"] == 9:
        raise SystemExit
    return {"cls": 10 // (sample["cls"] != 3) * 0 + sample["cls"]}


def test_failures_and_timeouts_count_against_the_budget(data, tmp_path):
    mapped, good = data.map(unlucky, timeout=1), [n for n in range(48) if n not in (3, 7, 9)]
    report = mapped.write(tmp_path / "a", max_failures=3, **INLINE)
    assert report.failures_by_cause == {"ZeroDivisionError": 1, "timeout": 1, "SystemExit": 1}
    assert [sample["cls"] for sample in report.dataset.decode()] == good
    assert data.map(unlucky).write(tmp_path / "b", max_failures=3, timeout=1, **INLINE).written == 45
    for feed in (
        mapped.loader(48, on_error="replace", **HERE),
        mapped.stream(45, steps=1, lanes=1, on_error="skip", **HERE),
    ):
        assert set(next(iter(feed))["cls"]) <= set(good) and 3 in {int(own.key[1:]) for own in feed.failures}
    with pytest.raises(smr.ShardmrError, match=r'failed on sample "s0*3" of \S+tar: ZeroDivisionError'):
        list(mapped)


async def added(sample, number=1):
    return {**sample, "cls": sample["cls"] + number}


def test_draws_are_those_of_plain_functions(data):
    def drawn(change):
        random = data.map(change).random_map(lambda sample, rng: {**sample, "draw": rng.random()}).map(change)
        return [(batch["cls"].tolist(), batch["draw"].tolist()) for batch in random.loader(8, **HERE)], [
            s["draw"] for s in random
        ]

    assert drawn(added) == drawn(lambda sample: {**sample, "cls": sample["cls"] + 1})


def test_no_other_op_gives_a_coroutine(data):
    async def is_odd(sample):
        return sample["cls"] % 2

    async def twice(sample):
        yield sample
        yield sample

    def numbers(dataset):
        return [sample["cls"] for sample in dataset]

    few = data.take(3)
    assert numbers(few.filter(is_odd)) == numbers(few.filter(lambda sample: is_odd(sample))) == [1]
    assert numbers(few.with_columns(odd=is_odd).where(lambda columns: columns["odd"] > 0)) == [1]
    assert (
        numbers(few.map(functools.partial(added, number=2))) == numbers(few.map(lambda s: added(s, 2), 2)) == [2, 3, 4]
    )
    assert numbers(few.flat_map(twice)) == [0, 0, 1, 1, 2, 2] and numbers(few.map_batches(added, 2)) == [1, 2, 3]
    assert list(few.map(lambda sample: (sample,)).map_tuple(is_odd)) == [(0,), (1,), (0,)]


@pytest.mark.parametrize("options", [{"processes": True}, {"num_parallel_calls": 5000}, {"timeout": 0}])
def test_options_that_cannot_work_are_refused(data, options):
    with pytest.raises(smr.ShardmrError, match=r"4,096 calls|timeout"):
        data.map(added, **options)
    with pytest.raises(smr.ShardmrError, match="is for an `async def`"):
        data.map(np.copy, timeout=1)


class Endpoint(BaseHTTPRequestHandler):
    """Of each image's first tries, it throttles some and drops some. It refuses one image for good."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        image = request["messages"][0]["content"][0]["image_url"]["url"].partition(",")[2]
        number, is_first = int(base64.b64decode(image)), image not in self.server.asked
        self.server.asked.add(image)
        if is_first and number % 3 == 0:
            return
        status = 400 if number == 5 else 429 if is_first and number % 3 == 1 else 200
        time.sleep(0.01)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": f"image {number}"}}]}).encode())

    def log_message(self, *_):
        pass


def test_the_recipe_outlasts_a_server_that_throttles_and_drops_requests(tmp_path, monkeypatch):
    smr.from_items([{"jpg": b"%d" % n} for n in range(40)], samples_per_shard=20).write(tmp_path / "in", **INLINE)
    monkeypatch.setenv("SHARDMR_CLUSTER", "inline")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Endpoint)
    server.asked = set()
    with serving(server):
        url = f"http://127.0.0.1:{server.server_port}/v1"
        said = recipe(
            "recaption.py",
            tmp_path / "in",
            "-o",
            tmp_path / "out",
            "--url",
            url,
            "--model",
            "m",
            "--max-failures",
            1,
            "--calls",
            4,
        )
    assert "39 written + 0 filtered + 1 failed" in said
    assert [own["caption.txt"] for own in smr.read(tmp_path / "out").decode()] == [
        f"image {n}" for n in range(40) if n != 5
    ]


def test_ops_that_cannot_await_refuse_and_no_key_is_compared_by_its_type_alone():
    async def ask(sample, *_):
        return sample

    data = smr.from_items([{"cls": n} for n in range(5)])
    for use in (
        data.distinct, data.sort, data.count_by, data.interleave, data.where, data.distinct_near,
        lambda fn: data.group_by("cls", fn), lambda fn: data.join(data, key=fn),
        lambda fn: data.reduce(int, fn, max),
    ):  # fmt: skip
        with pytest.raises(smr.ShardmrError, match="is an async function"):
            use(ask)
    for key in (lambda sample: (n for n in [sample["cls"]]), lambda sample: (1, sample.values())):
        with pytest.raises(smr.ShardmrError, match="cannot be compared"):
            list(data.distinct(key))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_skips_failures_keeps_the_calls_of_all_its_lanes_in_flight(workers):
    def plain(sample):
        assert sample["cls"] % 7
        return sample

    data = smr.from_items([{"cls": n} for n in range(3000)], samples_per_shard=30)
    options = {"workers": workers, "format": "numpy", "on_error": "skip", "max_failures": 10**6}

    async def picky(sample):
        return plain(sample)

    ours, theirs = (
        [batch["cls"].tolist() for batch in data.map(fn).stream(50, 12, **options)] for fn in (picky, plain)
    )
    assert ours == theirs
    first, *_ = data.map(Counting, 128).stream(128, 1, **options)
    assert 64 < first["running"].max() <= 128


def test_a_call_that_blocks_the_loop_does_not_time_the_others_out(tmp_path, monkeypatch):
    async def ask(sample):
        await asyncio.sleep(0.05)
        time.sleep(1.6 * (sample["cls"] == 3))
        await asyncio.sleep(0.05)
        return sample

    data = smr.from_items([{"cls": n} for n in range(20)])
    assert data.map(ask, timeout=1).write(tmp_path / "a", **INLINE, max_failures=20).written == 20
    monkeypatch.setattr("shardmr.ops.awaiting._LEAST_PATIENCE_SECONDS", 0)
    with pytest.raises(smr.ShardmrError, match="blocked its event loop"):
        data.map(ask, timeout=0.3).write(tmp_path / "b", **INLINE, max_failures=20)


def test_a_call_that_crashes_its_worker_fails_alone(tmp_path):
    async def ask(sample):
        return os._exit(9) if sample["cls"] == 3 else sample

    report = smr.from_items([{"cls": n} for n in range(8)]).map(ask).write(tmp_path, client="local", max_failures=1)
    assert [sample["cls"] for sample in report.dataset.decode()] == [0, 1, 2, 4, 5, 6, 7]


def test_an_async_function_cannot_loop_over_a_dataset_that_has_one():
    async def inner(sample):
        return sample

    async def outer(sample):
        return len(list(smr.range(3).map(inner)))

    async def apart(sample):
        return len(await asyncio.to_thread(lambda: list(smr.range(3).map(inner))))

    with pytest.raises(smr.ShardmrError, match="same event loop"):
        list(smr.range(1).map(outer))
    assert list(smr.range(1).map(apart)) == [3]
