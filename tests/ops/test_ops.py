import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import INLINE, captions, keys, make_shards, plain, read_tars, run_script, upper

import shardmr as smr


@pytest.fixture
def ten(tmp_path):
    return smr.read(make_shards(tmp_path / "in", [6, 4]))


def test_methods_return_new_datasets_and_run_nothing(ten):
    failing = ten.map(lambda sample: 1 / 0)
    assert plain(ten) == plain(ten) == captions(range(10))
    assert failing.count() == 10
    assert "1. map(<lambda> at test_ops.py:" in failing.explain()


def test_fields_can_be_chosen_renamed_and_turned_into_tuples(ten):
    assert plain(ten.select("png;txt"))[1] == {"__key__": "s00001", "txt": b"caption 1"}
    assert set(next(iter(ten.rename({"cls": "id"}, text="caption;txt")))) == {"__key__", "__url__", "id", "text"}
    assert next(iter(ten.decode(only="cls").to_tuple("__key__", "cls txt"))) == ("s00000", 0, b"caption 0")
    assert list(ten.decode().to_tuple("cls txt").map_tuple(None, len))[2] == (2, 9)


@pytest.mark.parametrize(
    ("extend", "words"),
    [
        (lambda d: d.to_tuple("jpg"), 'no field "jpg"; its fields are cls, txt'),
        (lambda d: d.rename(txt="cls"), "already has"),
        (lambda d: d.map(lambda sample: None), "returned None.*filter"),
        (lambda d: d.flat_map(lambda sample: sample), "one dict"),
        (lambda d: d.to_tuple("cls").decode(), "before to_tuple"),
        (lambda d: d.map_batches(lambda batch: {**batch, "cls": []}, 4), "equally long"),
    ],
)
def test_a_misused_op_names_the_shard_the_key_and_the_way_out(ten, extend, words):
    with pytest.raises(smr.ShardmrError, match=rf'"s00000" of .*in-000\.tar.*{words}'):
        list(extend(ten))


def test_the_users_exception_stays_attached(ten):
    with pytest.raises(smr.ShardmrError) as caught:
        list(ten.map(lambda sample: sample["nope"]))
    assert isinstance(caught.value.__cause__, KeyError)


def test_results_inherit_keys(ten):
    assert keys(ten.map(lambda sample: {"txt": "x"}))[:2] == ["s00000", "s00001"]
    assert keys(ten.flat_map(lambda sample: [{"txt": "x"}] * 2))[:3] == ["s00000_0", "s00000_1", "s00001_0"]


def test_a_class_is_constructed_once(ten):
    made = []

    class Adder:
        def __init__(self, amount):
            made.append(amount)

        def __call__(self, batch):
            return {"cls": batch["cls"] + made[0], "json": [len(batch["txt"])] * len(batch["txt"])}

    got = list(ten.decode().map_batches(Adder, 4, init_kwargs={"amount": 100}))
    assert [(sample["__key__"], sample["cls"]) for sample in got] == [(f"s{n:05d}", n + 100) for n in range(10)]
    assert [sample["json"] for sample in got] == [4, 4, 4, 4, 2, 2, 4, 4, 4, 4]
    assert made == [100]


def test_random_draws_are_the_same_when_iterating_and_writing(ten, tmp_path):
    def draw(sample, rng):
        return {**sample, "txt": b"%d" % rng.integers(2**60)}

    drawn = plain(ten.random_map(draw))
    assert len({sample["txt"] for sample in drawn}) == 10
    assert drawn != plain(ten.random_map(draw, seed=1))
    ten.map(upper).random_map(draw).write(tmp_path / "out", pool=2, **INLINE)
    assert read_tars(tmp_path / "out") == drawn


def test_shuffle_permutes_by_its_seed(ten, tmp_path):
    order = keys(ten.shuffle(5, seed=1))
    assert sorted(order) == keys(ten) != order
    assert order == keys(ten.shuffle(5, seed=1)) != keys(ten.shuffle(5, seed=2))
    written = keys(ten.shuffle(5).write(tmp_path / "out", **INLINE).dataset)
    assert sorted(written[:6]) + sorted(written[6:]) == keys(ten) != written


STEPS = {
    "map": lambda n: [n + 1],
    "filter": lambda n: [n] if n % 3 else [],
    "flat": lambda n: [n] * (n % 3),
    "batch": lambda n: [n * 2],
    "fail": lambda n: [n + 0 * (1 // (n % 5))],
}


def extended(dataset, name):
    step = STEPS[name]
    if name == "filter":
        return dataset.filter(lambda sample: step(sample["cls"]))
    if name == "flat":
        return dataset.flat_map(lambda sample: [{"cls": n} for n in step(sample["cls"])])
    if name == "batch":
        return dataset.map_batches(lambda batch: {"cls": batch["cls"] * 2}, 3)
    return dataset.map(lambda sample: {"cls": step(sample["cls"])[0]})


@given(st.lists(st.integers(0, 30), max_size=20), st.lists(st.sampled_from(list(STEPS)), max_size=5))
def test_any_chain_gives_the_plain_answer_and_a_ledger_that_balances(tmp_path_factory, numbers, names):
    expected, failed = [], 0
    for number in numbers:
        values = [number]
        try:
            for name in names:
                values = [result for value in values for result in STEPS[name](value)]
            expected += values
        except ZeroDivisionError:
            failed += 1
    dataset = smr.from_items([{"cls": n} for n in numbers], samples_per_shard=7)
    for name in names:
        dataset = extended(dataset, name)
    report = dataset.write(tmp_path_factory.mktemp("out"), max_failures=100, **INLINE)
    assert [sample["cls"] for sample in report.dataset.decode()] == expected
    assert (report.read, report.written, report.failed) == (len(numbers), len(expected), failed)
    assert report.read + report.added == report.written + report.filtered + report.failed
    if not failed:
        assert [sample["cls"] for sample in dataset] == expected
        assert dataset.count() == len(expected)


def test_items_are_not_changed_by_ops():
    items = [{"npy": np.zeros(1), "cls": 1}]
    assert [sample["cls"] for sample in smr.from_items(items).map(lambda s: s.update(cls=2) or s)] == [2]
    assert items[0]["cls"] == 1 and "__key__" not in items[0]


def test_reading_loads_no_heavy_library(tmp_path):
    make_shards(tmp_path / "in", [2])
    out, _ = run_script(tmp_path, "list(smr.read('in').decode()); print(*sys.modules)")
    assert not {"torch", "dask", "distributed", "numpy", "PIL"} & set(out.split())


def test_shards_of_the_same_name_get_their_own_draws(tmp_path):
    dataset = smr.read([make_shards(tmp_path / name, [3]) for name in "ab"]).random_map(lambda _, rng: rng.random())
    (batch,) = dataset.loader(6, workers=0, format="numpy")
    assert len(set(dataset)) == len(set(batch)) == 6


def test_a_shuffle_before_map_batches_mixes_the_batches_of_a_job(tmp_path):
    seen = []
    dataset = smr.read(make_shards(tmp_path / "in", [20])).shuffle(20)
    dataset.map_batches(lambda batch: seen.append(keys(batch)) or batch, 10, format="list").write(
        tmp_path / "out", **INLINE
    )
    assert sorted(seen[0]) != keys(captions(range(10)))


def test_exiting_is_a_failed_sample(ten, tmp_path):
    report = ten.map(lambda s: s if s["cls"] != b"3" else sys.exit(0)).write(tmp_path / "out", max_failures=1, **INLINE)
    assert (report.written, report.failed) == (9, 1)
