import json
import os
import pty
import select
import shutil
import time
import urllib.request

import pytest
from support import (
    INLINE,
    captions,
    children,
    encoded,
    keys,
    leftovers,
    make_shards,
    photo,
    read_tars,
    run_script,
    shard_bytes,
    stops_between,
    until,
    upper,
    write_tar,
)

import shardmr as smr


def with_pid(folder):
    """Notes its process in each sample. It is slow until a second process has joined in, however long that takes."""
    folder.mkdir()

    def note(sample):
        (folder / str(os.getpid())).touch()
        time.sleep(0.1 * (len(os.listdir(folder)) < 2))
        return {**sample, "txt": str(os.getpid())}

    return note


def pids(report):
    return {sample["txt"] for sample in report.dataset}


def test_inline_local_and_remote_runs_write_the_same_bytes(tmp_path, client):
    for shard in range(3):
        write_tar(
            tmp_path / "in" / f"{shard}.tar",
            [{"__key__": f"{shard}-{n}", "jpg": encoded(photo(seed=n))} for n in range(20)],
        )
    dataset = smr.read(tmp_path / "in").map(smr.image.RandomResizedCrop(32)).shuffle(4)
    ways = [{"client": "inline"}, {}, {"pool": 3}, {"client": client}, {"client": client.scheduler.address, "pool": 0}]
    for number, way in enumerate(ways):
        report = dataset.write(tmp_path / f"out{number}", **way)
        assert (report.read, report.written, report.shards_run) == (60, 60, 3)
        assert shard_bytes(tmp_path / f"out{number}") == shard_bytes(tmp_path / "out0")


def test_map_shards_makes_each_named_output(tmp_path):
    source = make_shards(tmp_path / "in", [3, 0, 2])
    pairs = [(path, tmp_path / f"o{n % 2}" / f"{n}.tgz") for n, path in enumerate(sorted(source.iterdir()))]
    report = smr.map_shards(lambda sample: {**sample, "cls": sample["cls"] + 1}, pairs, decoder="pil", **INLINE)
    assert [sample["cls"] for sample in read_tars(*(out for _, out in pairs))] == [b"1", b"2", b"3", b"4", b"5"]
    assert str(report).startswith("3 shards run and 0 reused") and "5 read = 5 written" in str(report)


@pytest.mark.parametrize(
    ("out", "names"),
    [
        ("out", ["in-000.tar", "in-001.tar"]),
        ("out/x-%02d.tar", ["x-00.tar", "x-01.tar"]),
        ("out/x-{shard:02d}.tar", ["x-00.tar", "x-01.tar"]),
        ("out/{a,b}.tar", ["a.tar", "b.tar"]),
    ],
)
def test_outputs_are_named_as_asked_and_all_else_is_out_of_sight(tmp_path, out, names):
    smr.read(make_shards(tmp_path / "in", [1, 1])).write(f"{tmp_path}/{out}", **INLINE)
    assert sorted(os.listdir(tmp_path / "out")) == [".shardmr", *names]


def test_outputs_that_would_destroy_something_are_refused(tmp_path):
    source = make_shards(tmp_path / "in", [1, 1])
    (tmp_path / "alias").symlink_to(source)
    write_tar(tmp_path / "taken" / "in-001.tar", captions([9]))
    before = shard_bytes(source), shard_bytes(tmp_path / "taken")
    cases = [
        (source, source, "same file as an input"),
        (source, tmp_path / "alias", "same file as an input"),
        ([source, make_shards(tmp_path / "more", [1])], tmp_path / "out", "collide"),
        (source, tmp_path / "one.tar", "2 input shards and 1 output names"),
        (source, tmp_path / "taken", "no shardmr job wrote it"),
    ]
    for inputs, out, words in cases:
        with pytest.raises(smr.ShardmrError, match=words):
            smr.read(inputs).write(out, **INLINE)
    assert (shard_bytes(source), shard_bytes(tmp_path / "taken")) == before


def test_a_job_that_writes_beside_its_inputs_never_takes_its_own_outputs(tmp_path):
    dataset = smr.read(make_shards(tmp_path, [2, 2])).map(upper)
    dataset.write(tmp_path / "big-%d.tar", **INLINE)
    again = dataset.write(tmp_path / "big-%d.tar", **INLINE)
    assert (again.shards_reused, again.shards_run, again.written) == (2, 0, 4)


@pytest.mark.parametrize("way", ["inline", "local", "remote"])
def test_an_exception_arrives_with_its_sample_and_traceback_and_no_partial_shard(tmp_path, request, way):
    def fragile(sample):
        if sample["cls"] == b"7":
            raise LookupError("no seven")
        return sample

    client = {"inline": "inline", "local": None}[way] if way != "remote" else request.getfixturevalue("client")
    with pytest.raises(smr.ShardmrError, match=r'map\(fragile at .*"s00007" of .*in-001\.tar.*no seven') as caught:
        smr.read(make_shards(tmp_path / "in", [5, 5])).map(fragile).write(tmp_path / "out", client=client)
    assert isinstance(caught.value.__cause__, LookupError)
    assert 'raise LookupError("no seven")' in "".join(__import__("traceback").format_exception(caught.value))
    assert not (tmp_path / "out" / "in-001.tar").exists() and not leftovers(tmp_path)


def test_a_commit_record_describes_its_shard(tmp_path):
    import xxhash

    smr.read(make_shards(tmp_path / "in", [3])).write(tmp_path / "out", **INLINE)
    data = (tmp_path / "out" / "in-000.tar").read_bytes()
    text = (tmp_path / "out" / ".shardmr" / "in-000.tar.json").read_text()
    record = json.loads(text)
    assert (record["format"], record["size"], record["blocks"]) == (1, len(data), [4, 4, 4])
    assert record["digest"] == "xxh3-128:" + xxhash.xxh3_128_hexdigest(data)
    assert str(tmp_path) not in text


def test_a_copied_folder_still_counts_as_done(tmp_path):
    dataset = smr.read(make_shards(tmp_path / "in", [1] * 20)).map(upper)
    dataset.write(tmp_path / "out", **INLINE)
    shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copyfile)
    assert dataset.write(tmp_path / "copy", **INLINE).shards_reused == 20


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_one_shard_uses_every_core_and_many_do_not_oversubscribe(tmp_path):
    cores = len(os.sched_getaffinity(0))
    one = smr.read(make_shards(tmp_path / "one", [100 * cores])).map(with_pid(tmp_path / "x")).write(tmp_path / "a")
    many = (
        smr.read(make_shards(tmp_path / "many", [10] * 8 * cores)).map(with_pid(tmp_path / "y")).write(tmp_path / "b")
    )
    assert 1 < len(pids(one)) <= cores and 1 < len(pids(many)) <= cores


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_the_last_large_shard_takes_the_cores_that_fall_idle(tmp_path):
    note = with_pid(tmp_path / "pids")
    dataset = smr.read(make_shards(tmp_path / "in", [500] + [1] * 20))
    dataset.map(lambda sample: note(sample) if int(sample["cls"]) < 500 else sample).write(tmp_path / "out")
    large = read_tars(tmp_path / "out" / "in-000.tar")
    assert keys(large) == keys(captions(range(500))) and len({sample["txt"] for sample in large}) > 1


def test_unordered_output_has_every_sample(tmp_path):
    def slow_start(sample):
        (tmp_path / sample["__key__"]).touch()
        until(lambda: sample["cls"] != b"0" or len(list(tmp_path.glob("s0*"))) == 30)
        return sample

    dataset = smr.read(make_shards(tmp_path / "in", [30])).map(slow_start)
    written = keys(dataset.write(tmp_path / "out", ordered=False, pool=3, **INLINE).dataset)
    assert sorted(written) == keys(captions(range(30))) != written


def test_tasks_are_named_after_shards_and_submitted_in_a_window(tmp_path, client):
    def gated(sample):
        until((tmp_path / "go").exists)
        return sample

    job = smr.read(make_shards(tmp_path / "in", [1] * 40)).map(gated).submit(tmp_path / "out", client=client)
    until(lambda: any(client.processing().values()))
    stops_between(4, 19, lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    known = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))
    assert known and all(".tar" in key and "in-0" in key for key in known)
    assert (job.status().state, job.status().shards_done) == ("running", 0)
    (tmp_path / "go").touch()
    assert job.result().written == job.status().shards_done == 40
    until(lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    assert not any(client.run(lambda: __import__("psutil").Process().children()).values())


def test_the_local_cluster_serves_its_dashboard_on_loopback_only_and_then_goes(tmp_path):
    import psutil

    def gated(sample):
        (tmp_path / "started").touch()
        until((tmp_path / "go").exists)
        return sample

    before = children()
    job = smr.read(make_shards(tmp_path / "in", [1, 1])).map(gated).submit(tmp_path / "out")
    assert b"Bokeh" in urllib.request.urlopen(job.dashboard_link).read()
    assert b"dask_scheduler" in urllib.request.urlopen(job.dashboard_link.replace("status", "metrics")).read()
    until((tmp_path / "started").exists)
    sockets = [socket for pid in children() - before for socket in psutil.Process(pid).net_connections()]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    (tmp_path / "go").touch()
    job.result()
    assert children() <= before


SCRIPT = """
    import helpers
    from helpers import shout
    environment = dict(os.environ)

    def lazily(sample):
        import late
        return {**sample, "json": [late.WORD, "torch" in sys.modules]}

    dataset = smr.read("in").map(shout).map(lambda sample: {**sample, "cls": helpers.FACTOR}).map(lazily)
    dataset.write("out", client=sys.argv[1] or None)
    assert environment == dict(os.environ)
"""


@pytest.mark.parametrize("way", ["local", "remote"])
def test_a_script_without_a_guard_sends_its_lambdas_and_local_modules(tmp_path, request, way):
    make_shards(tmp_path / "in", [1, 1])
    (tmp_path / "helpers.py").write_text("FACTOR = 3\ndef shout(s):\n    return {**s, 'txt': s['txt'] * FACTOR}")
    (tmp_path / "late.py").write_text("WORD = 'late'")
    _, errors = run_script(
        tmp_path, SCRIPT, request.getfixturevalue("client").scheduler.address if way == "remote" else ""
    )
    assert read_tars(tmp_path / "out")[0] == {
        "__key__": "s00000",
        "cls": b"3",
        "txt": b"caption 0" * 3,
        "json": b'["late", false]',
    }
    assert "http://127.0.0.1:" in errors and "2/2 shards, 2 samples" in errors and "samples/s" in errors
    assert "\r" not in errors and len(errors.splitlines()) < 6


def test_a_module_that_workers_cannot_see_travels_by_value(tmp_path, client, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "vanishing.py").write_text("def mark(sample):\n    return {**sample, 'txt': 'marked'}")
    monkeypatch.syspath_prepend(tmp_path / "code")
    import vanishing

    shutil.rmtree(tmp_path / "code")
    report = smr.read(make_shards(tmp_path / "in", [1])).map(vanishing.mark).write(tmp_path / "out", client=client)
    assert pids(report) == {b"marked"}


def test_a_large_closure_and_a_class_reach_the_workers(tmp_path, client):
    table = list(range(100_000))

    class Lookup:
        def __init__(self, log):
            with open(log, "a") as file:
                print(os.getpid(), file=file)

        def __call__(self, sample):
            return {**sample, "cls": table[-1]}

    dataset = smr.read(make_shards(tmp_path / "in", [2] * 10)).map(Lookup, init_kwargs={"log": tmp_path / "log"})
    assert {sample["cls"] for sample in dataset.write(tmp_path / "out", client=client).dataset} == {b"99999"}
    constructed = (tmp_path / "log").read_text().split()
    assert len(constructed) == len(set(constructed)) < 10


def test_a_function_that_cannot_travel_is_refused_before_anything_is_written(tmp_path):
    lock = __import__("threading").Lock()
    dataset = smr.read(make_shards(tmp_path / "in", [1])).map(lambda sample: lock and sample)
    with pytest.raises(smr.ShardmrError, match=r"cannot be sent.*inline"):
        dataset.write(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert dataset.write(tmp_path / "out", **INLINE).written == 1


def test_a_terminal_gets_a_bar(tmp_path, monkeypatch):
    def shows(*parts):
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 65536))
        return all(part.encode() in shown for part in parts)

    def midway():
        return shows("\r", "█", "░", "1/2 shards", " left")

    def paced(sample):
        """The bar is drawn only now and then, so the second shard lingers until it has been seen."""
        time.sleep(0.05 * (int(sample["cls"]) >= 40 and not midway()))
        return sample

    (screen, terminal), shown = pty.openpty(), bytearray()
    with open(terminal, "w") as stderr:
        monkeypatch.setattr("sys.stderr", stderr)
        smr.read(make_shards(tmp_path / "in", [40, 400])).map(paced).write(tmp_path / "out", client="inline")
        assert until(lambda: shows("2/2 shards", "samples/s")) and midway()
    os.close(screen)
