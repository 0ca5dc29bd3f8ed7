"""Whatever the ops, a loop, a job and a loader give the samples of a model in plain Python."""

import json
import operator
import os
import random
from itertools import count

import numpy as np
import pytest
from support import INLINE

import shardmr as smr

NUMBERS = count()
SEEDS = int(os.environ.get("TESTS_SEEDS", 120))
ROWS = [{"__key__": f"k{n:02d}", "n": n * 7 % 24} for n in range(24)]


def plus_one(sample):
    return {**sample, "n": sample["n"] + 1}


def is_kept(sample):
    return sample["n"] % 3


def copies(sample):
    return [{"__key__": f"{sample['__key__']}c{at}", "n": sample["n"] + at} for at in range(sample["n"] % 3)]


def remainder(sample):
    return sample["n"] % 11


def total(key, samples):
    return {"n": sum(sample["n"] for sample in samples)}


def groups(rows):
    found = {}
    for row in rows:
        found.setdefault(remainder(row), []).append(row)
    return list(found.values())


def same(rows):
    return rows


def some_keys(rows):
    return [row["__key__"] for row in rows[::2]]


def words(sample):
    """Samples with the same remainder are copies but for one word."""
    return " ".join([*(f"w{remainder(sample)}x{at}" for at in range(200)), str(sample["n"])])


def with_draw(sample, rng):
    return {**sample, "draw": int(rng.integers(2**40))}


def tokens(sample):
    return {"ids.npy": np.arange(1, sample["n"] % 7 + 2) + 100 * sample["n"]}


# Each op on a dataset, and on a list. The first may look at the list that the dataset stands for.
OPS = {
    "map": (lambda data, _: data.map(plus_one), lambda rows: list(map(plus_one, rows))),
    "threads": (lambda data, _: data.map(plus_one, 2), lambda rows: list(map(plus_one, rows))),
    "map_batches": (lambda data, _: data.map_batches(list, 3, format="list"), same),
    "filter": (lambda data, _: data.filter(is_kept), lambda rows: list(filter(is_kept, rows))),
    "flat_map": (lambda data, _: data.flat_map(copies), lambda rows: [new for row in rows for new in copies(row)]),
    "interleave": (lambda data, _: data.interleave(copies, 1), lambda rows: [new for row in rows for new in copies(row)]),
    "take": (lambda data, _: data.take(13), lambda rows: rows[:13]),
    "skip": (lambda data, _: data.skip(3), lambda rows: rows[3:]),
    "select": (lambda data, _: data.decode().select("n"), same),
    "prefetch": (lambda data, _: data.prefetch(2), same),
    "window": (lambda data, _: data.window(2), same),
    "cache": (lambda data, _: data.cache(), same),
    "cache(path)": (lambda data, _: data.cache(f"cache{next(NUMBERS)}/"), same),
    "batch": (lambda data, _: data.batch(4).unbatch().map(lambda row: {**row, "n": int(row["n"])}), same),
    "repeat": (lambda data, rows: data.repeat(2).take(len(rows)), same),
    "mix of one": (lambda data, _: smr.mix([data]).sort(), lambda rows: sorted(rows, key=lambda row: row["__key__"])),
    "where": (
        lambda data, _: data.where(lambda columns: columns["n"] > 4),
        lambda rows: [row for row in rows if row["n"] > 4],
    ),
    "column": (
        lambda data, _: data.with_columns(rest=remainder).where(lambda columns: columns["rest"] != 2),
        lambda rows: [row for row in rows if remainder(row) != 2],
    ),
    "subset": (lambda data, rows: data.subset(some_keys(rows)), lambda rows: rows[::2]),
    "reshard": (lambda data, _: data.reshard(samples=5), same),
    "sort": (lambda data, _: data.sort("n"), lambda rows: sorted(rows, key=lambda row: row["n"])),
    "shuffle_all": (lambda data, _: data.shuffle_all().sort(), lambda rows: sorted(rows, key=lambda row: row["__key__"])),
    "distinct": (lambda data, _: data.distinct(remainder), lambda rows: [group[0] for group in groups(rows)]),
    "distinct_near": (lambda data, _: data.distinct_near(words), lambda rows: [group[0] for group in groups(rows)]),
    "group_by": (
        lambda data, _: data.group_by(remainder, total),
        lambda rows: [{"__key__": group[0]["__key__"], **total(0, group)} for group in groups(rows)],
    ),
    "join": (
        lambda data, rows: data.join(smr.from_items([{"__key__": key} for key in some_keys(rows)])),
        lambda rows: rows[::2],
    ),
}  # fmt: skip


def source(kind, folder):
    items = smr.from_items(ROWS, samples_per_shard=7)
    if kind == "table":
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
        return smr.from_table(folder / "rows.jsonl", samples_per_shard=7)
    if kind == "generator":
        return smr.from_generator(iter, [ROWS])
    return items.write(folder / "in", **INLINE).dataset if kind == "shards" else items


def pairs(samples):
    return [(sample["__key__"], sample["n"]) for sample in samples]


def loaded(dataset, **options):
    batches = dataset.to_tuple("__key__ n").loader(4, drop_last=False, workers=0, format="numpy", **options)
    return [(key, int(n)) for keys, numbers in batches for key, n in zip(keys, numbers, strict=True)]


@pytest.fixture
def drawn(seed, tmp_path, monkeypatch):
    """A dataset of a few random ops, and the rows that it stands for."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDMR_CLUSTER", "inline")
    rng = random.Random(seed)
    dataset, rows = source(rng.choice(["shards", "shards", "items", "table", "generator"]), tmp_path), ROWS
    for name in rng.choices(list(OPS), k=rng.randint(1, 4)):
        if OPS[name][1](rows):
            dataset, rows = OPS[name][0](dataset, rows), OPS[name][1](rows)
    return dataset, rows


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_terminal_gives_the_samples_of_the_model(drawn, seed):
    dataset, rows = drawn
    assert pairs(dataset) == pairs(rows), dataset
    assert dataset.count() == len(rows), dataset
    assert dataset.reduce(list, lambda seen, row: seen + pairs([row]), operator.add) == pairs(rows), dataset
    report = dataset.write("out/", **INLINE)
    assert pairs(report.dataset) == pairs(rows), dataset
    assert report.read + report.added == report.written + report.filtered and report.written == len(rows), dataset
    assert sorted(loaded(dataset, seed=seed)) == sorted(pairs(rows)), dataset


@pytest.mark.parametrize("seed", range(SEEDS // 4))
def test_a_random_op_after_any_pipeline_has_its_own_repeatable_draw_for_each_sample(drawn):
    dataset, rows = drawn[0].random_map(with_draw), drawn[1]

    def draws():
        loader = dataset.to_tuple("draw").loader(4, drop_last=False, workers=0, format="numpy")
        written = dataset.write(f"out{next(NUMBERS)}/", **INLINE).dataset
        return [
            [sample["draw"] for sample in dataset],
            [sample["draw"] for sample in written],
            [int(draw) for (batch,) in loader for draw in batch],
        ]

    first = draws()
    assert first == draws() and [len(set(each)) for each in first] == [len(rows)] * 3, dataset


@pytest.mark.parametrize("seed", range(SEEDS // 4))
def test_packed_rows_after_any_pipeline_hold_each_sample_once(drawn):
    dataset, rows = drawn[0].map(tokens).pack_sequences("ids.npy", 16, split=False), drawn[1]

    def unpacked(packed):
        ids = (row["ids.npy"][row["segments.npy"] == n] for row in packed for n in set(row["segments.npy"]) - {0})
        return sorted(each.tolist() for each in ids)

    loader = dataset.loader(1, drop_last=False, workers=0, format="numpy")
    batches = ({name: batch[name][0] for name in ("ids.npy", "segments.npy")} for batch in loader)
    for packed in (dataset, dataset.write("out/", **INLINE).dataset.decode(), batches):
        assert unpacked(packed) == sorted(tokens(row)["ids.npy"].tolist() for row in rows), dataset


@pytest.mark.parametrize("seed", range(12))
def test_a_written_mix_has_the_order_of_a_loop(seed, tmp_path):
    rng, shards = random.Random(seed), source("shards", tmp_path)
    others = smr.from_items([{"__key__": f"o{n}", "n": n} for n in range(9)], samples_per_shard=4)
    datasets = [rng.choice([shards, shards.filter(is_kept), shards.skip(2)]), others.map(plus_one)]
    mixed = smr.mix(datasets, [rng.random() + 0.2, 0.5], seed, until=rng.choice(["first", "all"]))
    mixed = rng.choice([mixed, mixed.skip(2).take(11), mixed.filter(is_kept).take(7)])
    report = mixed.write(tmp_path / "out", **INLINE)
    assert pairs(report.dataset) == pairs(mixed) and report.shards_run > 1
    assert report.read + report.added == report.written + report.filtered
    assert mixed.write(tmp_path / "out", **INLINE).shards_run == 0
