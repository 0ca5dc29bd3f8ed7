"""Every op across shards gives the plain in-memory answer."""

import json
import operator
import os
import signal
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    INLINE,
    captions,
    cli,
    encoded,
    keys,
    make_shards,
    plain,
    read_tars,
    shard_bytes,
    start_script,
    write_tar,
)

import shardmr as smr

labels = st.lists(st.integers(0, 12), max_size=40)
shard_sizes = st.integers(1, 15)


def items(values, per_shard):
    samples = [{"__key__": f"k{n}", "cls": b"%d" % value} for n, value in enumerate(values)]
    return samples, smr.from_items(samples, samples_per_shard=per_shard)


def label(sample):
    return int(sample["cls"])


def outcome(dataset, tmp_path_factory):
    """The samples, which every terminal must agree on, and the report."""
    folder = tmp_path_factory.mktemp("out")
    report = dataset.write(folder, **INLINE)
    samples = read_tars(folder)
    assert samples == plain(dataset) and dataset.count() == report.written == len(samples)
    assert report.read + report.added == report.written + report.filtered + report.failed
    assert not list(folder.rglob("*.spill*"))
    return samples, report


@given(labels, shard_sizes, st.booleans(), st.sampled_from(["cls", label]))
def test_sort(tmp_path_factory, values, per_shard, reverse, key):
    samples, dataset = items(values, per_shard)
    assert outcome(dataset.sort(key, reverse=reverse), tmp_path_factory)[0] == sorted(
        samples, key=label, reverse=reverse
    )


@given(labels, shard_sizes, st.sampled_from(["cls", label]), st.booleans())
def test_distinct(tmp_path_factory, values, per_shard, key, ordered):
    samples, dataset = items(values, per_shard)
    got, report = outcome(dataset.distinct(key, ordered=ordered), tmp_path_factory)
    expected = [sample for n, sample in enumerate(samples) if values.index(values[n]) == n]
    assert (got if ordered else sorted(got, key=samples.index)) == expected
    assert (report.read, report.filtered) == (len(values), len(values) - len(expected))


@given(labels, shard_sizes)
def test_group_by(tmp_path_factory, values, per_shard):
    samples, dataset = items(values, per_shard)

    def summarise(key, group):
        return [{"txt": " ".join(keys(group)).encode()}] * (key % 3)

    groups = {value: [sample for sample in samples if label(sample) == value] for value in values}
    expected = [
        {"__key__": f"{group[0]['__key__']}_{n}", **result}
        for value, group in groups.items()
        for n, result in enumerate(summarise(value, group))
    ]
    assert outcome(dataset.group_by("cls", summarise), tmp_path_factory)[0] == expected


@given(labels, st.lists(st.integers(0, 12), max_size=12), shard_sizes, st.sampled_from(["inner", "left"]))
def test_join(tmp_path_factory, values, others, per_shard, how):
    samples, dataset = items(values, per_shard)
    rows = [{"id": value, "txt": b"row %d" % n} for n, value in enumerate(others)]
    other = smr.from_items(rows, samples_per_shard=3)
    joined = dataset.join(other, how, key="cls", other_key="id", rekey=True).map(without_id)
    if how == "inner" and values and set(values).isdisjoint(others):
        with pytest.raises(smr.ShardmrError, match="matched none"):
            outcome(joined, tmp_path_factory)
        return
    got, report = outcome(joined, tmp_path_factory)
    expected = [
        (sample["cls"], text)
        for sample in samples
        for text in [row["txt"] for row in rows if row["id"] == label(sample)] or [None] * (how == "left")
    ]
    assert [(sample["cls"], sample.get("txt")) for sample in got] == expected
    assert report.unmatched == sum(value not in others for value in values) and report.read == len(values)
    assert report.unmatched_other == sum(value not in values for value in others)


def without_id(sample):
    return {name: value for name, value in sample.items() if name != "id"}


@given(labels, shard_sizes, st.integers(1, 20))
def test_reshard_by_samples(tmp_path_factory, values, per_shard, most):
    samples, dataset = items(values, per_shard)
    got, report = outcome(dataset.reshard(samples=most), tmp_path_factory)
    counts = [smr.read(name).count() for name in report.reasons]
    assert got == samples and len(counts) == max(-(-len(values) // most), 1) and max(counts) - min(counts) <= 1


@given(st.lists(st.integers(0, 30_000), max_size=40), st.integers(10_240, 120_000))
def test_reshard_by_bytes(tmp_path_factory, sizes, most):
    samples = [{"__key__": f"k{n}", "bin": bytes(size)} for n, size in enumerate(sizes)]
    got, report = outcome(smr.from_items(samples, samples_per_shard=7).reshard(size=most), tmp_path_factory)
    assert got == samples
    assert all(os.path.getsize(name) <= most or smr.read(name).count() == 1 for name in report.reasons)


def test_resharding_by_bytes_leaves_no_runt(tmp_path):
    report = (
        smr.read(make_shards(tmp_path / "in", [3, 200, 17], 5000))
        .reshard(size=350_000)
        .write(tmp_path / "out", **INLINE)
    )
    assert [smr.read(name).count() for name in report.reasons] == [44] * 5


@given(labels, shard_sizes, st.integers(0, 5))
def test_chains_of_exchanges_and_reductions(values, per_shard, seed):
    samples, dataset = items(values, per_shard)
    chained = (
        dataset.decode().filter(lambda s: s["cls"] % 4).shuffle_all(seed).distinct("cls").sort("cls").reshard(samples=3)
    )
    collect = list, lambda found, sample: [*found, sample["cls"]], operator.add
    assert chained.reduce(*collect, **INLINE) == sorted({value for value in values if value % 4})
    assert dataset.reduce(*collect, **INLINE) == [sample["cls"] for sample in samples]
    assert dataset.count_by() == Counter(values)
    by_parity = dataset.reduce_by(lambda sample: label(sample) % 2, *collect, **INLINE)
    assert by_parity == {odd: [b"%d" % v for v in values if v % 2 == odd] for odd in {v % 2 for v in values}}


def test_a_shuffle_is_uniform_over_the_whole_dataset():
    dataset = smr.from_items(range(4), samples_per_shard=2)
    orders = Counter(tuple(dataset.shuffle_all(seed)) for seed in range(720))
    assert len(orders) == 24 and sum((count - 30) ** 2 / 30 for count in orders.values()) < 50  # chi-squared, p = 0.001


def test_results_are_the_same_wherever_they_are_computed(tmp_path, client, bucket):
    source = smr.read(make_shards(tmp_path / "in", [300, 1, 0, 700]))
    floats = float, lambda total, sample: total + 1 / (label(sample) + 0.1), operator.add
    ways = [
        INLINE,
        {"client": client},
        {"pool": 2},
        {"client": client, "scratch": f"{bucket.url}/scratch", "storage_options": bucket.options},
    ]
    assert len({source.reduce(*floats, **way) for way in ways[:3]}) == 1
    for number, way in enumerate(ways):
        source.shuffle_all(3).write(tmp_path / f"out{number}", **way)
        assert shard_bytes(tmp_path / f"out{number}") == shard_bytes(tmp_path / "out0")
    shuffled = read_tars(tmp_path / "out0")
    assert sorted(shuffled, key=label) == captions(range(1001)) != shuffled and not bucket.names()
    assert all(200 < len(read_tars(path)) < 300 for path in tmp_path.glob("out0/*.tar"))


def test_many_shards_share_mappers(tmp_path):
    report = smr.from_items(captions(range(600)), samples_per_shard=1).reshard(samples=100).write(tmp_path, **INLINE)
    assert plain(report.dataset) == captions(range(600))


def test_clashing_keys_are_an_error_with_a_way_out(tmp_path):
    dataset = smr.read([write_tar(tmp_path / f"{name}.tar", captions(range(3))) for name in "ab"])
    with pytest.raises(smr.ShardmrError, match=r'clash.*"s00000".*rekey'):
        dataset.reshard(samples=9).write(tmp_path / "out", **INLINE)
    assert len(set(keys(dataset.reshard(samples=9, rekey=True).write(tmp_path / "out", **INLINE).dataset))) == 6
    renamed = dataset.shuffle_all(rekey=lambda sample: sample["__url__"][-5] + sample["__key__"])
    assert sorted(keys(renamed))[::3] == ["as00000", "bs00000"]


def test_aligned_shards_join_without_an_exchange_and_others_with_one(tmp_path):
    source = smr.read(make_shards(tmp_path / "in", [3, 4]))
    extra = source.map(lambda sample: {"json": label(sample)})
    expected = [{**sample, "json": sample["cls"]} for sample in captions(range(7))]
    (tmp_path / "no-room").touch()  # an exchange could not use this as a folder
    aligned = source.join(extra.write(tmp_path / "a", **INLINE).dataset)
    assert plain(aligned.write(tmp_path / "out", scratch=tmp_path / "no-room", **INLINE).dataset) == expected
    assert sorted(shard_bytes(tmp_path / "out")) == ["in-000.tar", "in-001.tar"]
    assert aligned.write(tmp_path / "out", **INLINE).shards_reused == 2
    extra.sort(reverse=True).write(tmp_path / "b", **INLINE)
    assert plain(source.join(tmp_path / "b")) == expected


@pytest.mark.parametrize(
    ("extend", "words"),
    [
        (lambda d: d.sort("jpg"), r'"s00000" of .*in-000.*no field "jpg"'),
        (lambda d: d.sort(lambda s: label(s) or "zero"), "cannot compare"),
        (lambda d: d.sort(lambda s: float("nan")), "no place in an order"),
        (lambda d: d.group_by("cls", lambda key, group: 1 / key), "the key 0.*ZeroDivisionError"),
        (lambda d: d.join(d.map(lambda s: {**s, "txt": "other"})), '"txt", with different values'),
    ],
)
def test_what_cannot_work_is_a_clear_error(tmp_path, extend, words):
    with pytest.raises(smr.ShardmrError, match=words):
        list(extend(smr.read(make_shards(tmp_path, [3, 3]))))


def test_a_step_that_forgets_to_return_is_named(tmp_path):
    with pytest.raises(smr.ShardmrError, match=r"s00000.*step returned None"):
        smr.read(make_shards(tmp_path, [3])).reduce(list, list.append, operator.add, **INLINE)


def test_a_hot_key_spills(monkeypatch):
    monkeypatch.setattr("shardmr.ops.exchange_ops._GROUP_BYTES", 10_000)
    dataset = smr.from_items(captions(range(100), 1000), samples_per_shard=30)
    (got,) = dataset.group_by(
        lambda sample: "hot", lambda group: {"json": [isinstance(group, list), keys(group), keys(group[-1:])]}
    )
    assert got["json"] == [False, keys(dataset), ["s00099"]]


def test_failures_before_an_exchange_are_in_the_ledger_and_can_be_retried(tmp_path):
    def needs_file(sample):
        return sample if label(sample) != 4 else {**sample, "txt": (tmp_path / "fix").read_bytes()}

    dataset = smr.read(make_shards(tmp_path / "in", [5, 5])).filter(label).map(needs_file).shuffle_all()
    for _ in range(2):
        assert "10 read = 8 written + 1 filtered + 1 failed" in str(
            dataset.write(tmp_path / "out", max_failures=1, **INLINE)
        )
    assert json.loads(cli("status", tmp_path / "out", "--json").stdout)["failed"] == 1
    assert keys(smr.read(tmp_path / "out" / ".shardmr" / "failed")) == ["s00004"]
    (tmp_path / "fix").write_bytes(b"caption 4")
    assert sorted(plain(dataset.write(tmp_path / "out", retry_failed=True, **INLINE).dataset), key=label) == captions(
        range(1, 10)
    )
    assert not list(tmp_path.glob("out/.shardmr/failed/*"))


def test_a_rerun_does_nothing_unless_something_changed(tmp_path):
    def logged(sample):
        (tmp_path / f"saw-{sample['__key__']}").touch()
        return sample

    source = smr.read(make_shards(tmp_path / "in", [4, 4])).map(logged)
    source.reshard(samples=2).write(tmp_path / "out", **INLINE)
    (tmp_path / "saw-s00000").unlink()
    again = source.reshard(samples=2).write(tmp_path / "out", **INLINE)
    assert (again.shards_reused, again.read) == (4, 8) and not (tmp_path / "saw-s00000").exists()
    with pytest.raises(smr.ShardmrError, match=r"code has changed.*reshard\(samples=3\)"):
        source.reshard(samples=3).write(tmp_path / "out", **INLINE)
    write_tar(tmp_path / "in" / "in-001.tar", captions([9]))
    source.reshard(samples=2).write(tmp_path / "out", existing="keep", **INLINE)
    assert plain(smr.read(tmp_path / "out")) == captions([0, 1, 2, 3, 9])


def test_an_exchange_does_not_overwrite_its_input(tmp_path):
    smr.from_items(captions(range(4)), samples_per_shard=2).write(tmp_path / "a", **INLINE)
    shards = sorted(tmp_path.glob("a/*.tar"))
    for source in (shards, tmp_path / "a"):
        with pytest.raises(smr.ShardmrError, match="elsewhere"):
            smr.read(source).shuffle_all().write(tmp_path / "a", existing="overwrite", **INLINE)


KILLED = """
    from support import first_time
    def trap(phase):
        def step(sample):
            with open(f"{phase}.log", "a") as log:
                log.write("x")
            if sys.argv[1] == phase and os.path.getsize(f"{phase}.log") == 25 and first_time("sprung"):
                os.kill(os.getpid(), 9)
            return sample
        return step
    dataset = smr.read("in").map(trap("map")).{op}.map(trap("reduce"))
    dataset.write(sys.argv[2], client="inline", version=1)
"""


@pytest.mark.parametrize("phase", ["map", "reduce"])
@pytest.mark.parametrize(
    "op", ["shuffle_all(1)", "sort('txt')", "distinct('cls')", "reshard(samples=7)", "join(smr.read('in').sort())"]
)
def test_a_driver_killed_in_either_phase_resumes_to_the_same_bytes(tmp_path, support_in_scripts, op, phase):
    make_shards(tmp_path / "in", [10] * 4)

    def run(*arguments):
        process = start_script(tmp_path, KILLED.replace("{op}", op), *arguments)
        return process.communicate()[1] and process.returncode

    assert run(phase, "out") == -signal.SIGKILL or (tmp_path / "sprung").exists()
    assert not run(phase, "out") and (tmp_path / f"{phase}.log").stat().st_size <= 50
    assert phase == "map" or (tmp_path / "map.log").stat().st_size == 40
    assert not run("never", "undisturbed")
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "undisturbed")
    assert not [path for path in tmp_path.glob("out/**/*") if "spill" in path.name]


def test_full_scratch_is_a_clear_error_and_the_job_resumes(tmp_path):
    make_shards(tmp_path / "in", [2, 40, 2], 2000)
    limit = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
    limit += "resource.setrlimit(resource.RLIMIT_FSIZE, (20000,) * 2)"
    job = "smr.read('in').shuffle_all().write('out', client='inline', scratch='scratch')"
    assert (
        "scratch" in (errors := start_script(tmp_path, f"{limit}\n{job}").communicate()[1])
        and "no space is left" in errors
    )
    assert len(list(tmp_path.glob("scratch/*/*.spill"))) == 1
    start_script(tmp_path, job).communicate()
    assert smr.read(tmp_path / "out").count() == 44 and not list(tmp_path.glob("scratch/*"))


def test_a_damaged_spill_is_noticed_and_made_again(tmp_path):
    def fails_once(sample):
        return (tmp_path / "ready").stat() and sample

    dataset = smr.read(make_shards(tmp_path / "in", [5, 5])).sort().map(fails_once)
    with pytest.raises(smr.ShardmrError, match="ready"):
        dataset.write(tmp_path / "out", **INLINE)
    (tmp_path / "ready").touch()
    spill = next(tmp_path.rglob("*.spill"))
    spill.write_bytes(spill.read_bytes().replace(b"caption", b"CAPTION"))
    with pytest.raises(smr.ShardmrError, match="damaged"):
        dataset.write(tmp_path / "out", **INLINE)
    assert plain(dataset.write(tmp_path / "out", **INLINE).dataset) == captions(range(10))


def test_a_reduction_with_scratch_resumes(tmp_path):
    def step(total, sample):
        (tmp_path / "log").open("a").write("x")
        return total + (label(sample) < 4 or (tmp_path / "ready").stat().st_size == 0)

    dataset = smr.read(make_shards(tmp_path / "in", [4, 1]))
    with pytest.raises(smr.ShardmrError):
        dataset.reduce(int, step, operator.add, scratch=tmp_path / "scratch", **INLINE)
    (tmp_path / "ready").touch()
    assert dataset.reduce(int, step, operator.add, scratch=tmp_path / "scratch", **INLINE) == 5
    assert (tmp_path / "log").stat().st_size == 6 and not list(tmp_path.glob("scratch/*"))


def test_channel_statistics_weigh_every_pixel_the_same(tmp_path):
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 50 * n, (n * 3, 7, 3), np.uint8) for n in range(1, 5)] + [np.full((9, 9), 200, np.uint8)]
    write_tar(
        tmp_path / "a.tar",
        [{"__key__": str(n), "png": encoded(image, "PNG"), "cls": b"%d" % (n % 2)} for n, image in enumerate(images)],
    )
    pixels = (
        np.concatenate(
            [np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3)).reshape(-1, 3) for image in images]
        )
        / 255
    )
    stats = smr.read(tmp_path).channel_stats(**INLINE)
    np.testing.assert_allclose([stats.mean, stats.std], [pixels.mean(0), pixels.std(0)])
    found = json.loads(cli("stats", tmp_path, "--json").stdout)
    assert (found["labels"], tuple(found["channels"]["std"])) == ({"0": 3, "1": 2}, stats.std)


def test_the_commands(tmp_path):
    source = make_shards(tmp_path / "in", [4, 4])
    (tmp_path / "table.csv").write_text("key,animal\ns00001,cat\ns00002,cat\ns00005,dog\nother,fox\n")
    here = {"cwd": tmp_path}
    assert "unmatched in the join: 5, and 1" in cli("join", source, "table.csv", "-o", "a", **here).stdout
    assert "1 filtered" in cli("dedupe", "a", "-o", "b", "--key", "animal", "--scheduler", "inline", **here).stdout
    cli("shuffle", "b", "-o", "c", "--seed", 1, "--rekey", "--scheduler", "inline", **here)
    assert "1 shard run" in cli("reshard", "c", "-o", "d", "--size", "1MB", "--scheduler", "inline", **here).stdout
    assert sorted(sample["animal"] for sample in read_tars(tmp_path / "d")) == [b"cat", b"dog"]
