"""`map_batches` gives in a job what it gives in a loop, and nothing vanishes quietly."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import INLINE, keys, make_shards, plain

import shardmr as smr


def numbers(values, per_shard=10):
    return smr.from_items([{"cls": n} for n in values], samples_per_shard=per_shard)


def pack(samples):
    """One sample of a whole batch. 13 is bad, and -1 crashes."""
    values = [sample.pop("cls") for sample in samples]
    if -1 in values:
        os._exit(1)
    if 13 in values:
        raise ValueError("unlucky")
    return [{"json": values, "cls": sum(values) % 13}] if len(values) > 1 else []


def packed(report):
    return [sample["json"] for sample in report.dataset.decode()]


STEPS = {
    "filter": lambda d: d.filter(lambda sample: sample["cls"] % 3),
    "flat_map": lambda d: d.flat_map(lambda sample: [{"cls": sample["cls"]}] * (sample["cls"] % 3)),
    "draw": lambda d: d.random_map(lambda sample, rng: {"cls": int(rng.integers(13))}),
    "pack": lambda d: d.map_batches(pack, 3, format="list"),
    "sizes": lambda d: d.map_batches(lambda batch: {"cls": batch["cls"] * 0 + len(batch["cls"])}, 4),
}


@given(st.lists(st.integers(0, 12), max_size=40), st.lists(st.sampled_from(list(STEPS)), max_size=4), st.booleans())
def test_a_job_gives_what_a_loop_gives(tmp_path_factory, values, steps, may_fail):
    dataset = numbers(values, 25)
    for name in steps:
        dataset = STEPS[name](dataset)
    report = dataset.write(tmp_path_factory.mktemp("out"), max_failures=may_fail * 9, **INLINE)
    looped = list(dataset)
    assert plain(report.dataset.decode()) == looped and len(set(keys(looped))) == len(looped) == report.written
    assert (report.read, report.failed) == (len(values), 0)


def test_a_filter_does_not_shrink_the_batches_in_any_terminal(tmp_path):
    dataset = (
        numbers(range(14, 54), 40).filter(lambda sample: sample["cls"] % 5 == 0).map_batches(pack, 4, format="list")
    )
    expected = [[15, 20, 25, 30], [35, 40, 45, 50]]
    assert [sample["json"] for sample in dataset] == packed(dataset.write(tmp_path, pool=2, **INLINE)) == expected
    assert sorted(smr.imap_unordered(lambda sample: sample["json"], dataset, 1)) == expected
    assert dataset.reduce(list, lambda done, sample: [*done, sample["json"]], list.__add__, **INLINE) == expected
    assert max(map(len, keys(dataset))) < 20


@pytest.mark.parametrize(("bad", "pool"), [(13, 0), (-1, 1)])
def test_a_bad_sample_costs_no_neighbour(tmp_path, bad, pool):
    report = (
        numbers([1, bad, 2, 3, 4, 5])
        .map_batches(pack, 4, format="list")
        .write(tmp_path, pool=pool, max_failures=1, **INLINE)
    )
    assert packed(report) == [[1, 2, 3], [4, 5]] and (report.read, report.failed, report.filtered) == (6, 1, 3)
    assert [sample["cls"] for sample in smr.read(tmp_path / ".shardmr/failed")] == [b"%d" % bad]


def test_a_function_that_needs_several_samples_does_not_get_good_ones_blamed(tmp_path):
    dataset = numbers([1, 13, 2]).map_batches(lambda samples: [pack(samples)[0]], 3, format="list")
    assert packed(dataset.write(tmp_path, max_failures=9, **INLINE)) == [[1, 2]]


@pytest.mark.parametrize("crashes", [False, True])
def test_an_error_of_a_whole_batch_is_raised_whatever_the_budget(tmp_path, crashes):
    def model(samples):
        if len(samples) > 1:
            raise RuntimeError("out of memory") if not crashes else os._exit(3)
        return samples

    with pytest.raises(smr.ShardmrError, match=r'batch of 3 samples, from "000000000".*(out of memory|status 3)'):
        numbers(range(3)).map_batches(model, 3, format="list").write(
            tmp_path, max_failures=9, pool=int(crashes), **INLINE
        )


@pytest.mark.parametrize(
    ("extend", "counts"),
    [
        (lambda d: d.sort("cls", reverse=True).take(3), (10, 3, 7)),
        (lambda d: d.take(3), (10, 3, 7)),
        (lambda d: d.filter(lambda sample: sample["cls"] != b"9").skip(4), (10, 5, 5)),
        (lambda d: d.batch(4, drop_remainder=True).unbatch(), (10, 8, 2)),
    ],
)
def test_the_ledger_counts_what_the_ops_of_a_stream_drop(tmp_path, extend, counts):
    report = extend(smr.read(make_shards(tmp_path / "in", [6, 4]))).write(tmp_path / "out", **INLINE)
    assert (report.read, report.written, report.filtered) == counts


def test_a_job_or_a_shard_without_a_sample_warns_and_says_why(tmp_path, caplog):
    numbers(range(20)).write(tmp_path / "all", **INLINE)
    assert not caplog.text
    numbers(range(20)).filter(lambda sample: sample["cls"] < 5).write(tmp_path / "some", **INLINE)
    assert "1 of 2 shards had input and got no sample" in caplog.text and "shard-000001.tar" in caplog.text
    numbers(range(20)).filter(lambda sample: False).write(tmp_path / "none", **INLINE)
    assert "wrote no sample" in caplog.text and "20 were filtered" in caplog.text


@pytest.mark.parametrize("how", ["inner", "left"])
@pytest.mark.parametrize("ordered", [True, False])
def test_a_join_that_matches_nothing_is_an_error_if_inner_and_otherwise_warns(
    tmp_path, caplog, monkeypatch, how, ordered
):
    monkeypatch.setenv("SHARDMR_CLUSTER", "inline")
    joined = numbers(range(3)).join(smr.from_items([{"__key__": "x", "txt": "a"}]), how, ordered=ordered)
    for run in (list, lambda dataset: dataset.write(tmp_path)):
        caplog.clear()
        if how == "inner":
            with pytest.raises(smr.ShardmrError, match="matched none of its 3 samples"):
                run(joined)
            assert not list(tmp_path.glob("*.tar"))
        else:
            run(joined)
            assert caplog.text.count("matched none of its 3 samples") == 1
