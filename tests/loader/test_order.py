"""The order keeps its word through epochs, resumes and changes. The oracle counts what comes out, in plain Python."""

import json
import os
import random
import subprocess
import sys
from collections import Counter
from itertools import chain, islice, pairwise

import numpy as np
import pytest
from support import make_shards

import shardmr as smr
from shardmr.loader.order import source_order
from shardmr.loader.order.interleave import Interleave

SEEDS = int(os.environ.get("TESTS_SEEDS", 16))
HERE = {"workers": 0, "format": "numpy"}


def length_of(number):
    return 1 + number * 7919 % 41


def rows(first, count, per_shard=50):
    """A sample's tokens tell it and their places."""
    items = [
        {
            "__key__": f"k{n}",
            "n": n,
            "size": length_of(n),
            "kind": n % 3,
            "ids.npy": 100 * n + 1 + np.arange(length_of(n)),
        }
        for n in range(first, first + count)
    ]
    return smr.from_items(items, samples_per_shard=per_shard)


def numbers(samples):
    """Samples' numbers, or rows' tokens."""
    return [int(n) for own in samples for n in ([own["n"]] if "n" in own else own["ids.npy"][own["ids.npy"] > 0])]


class Run:
    """All the ranks of a loader. It goes on from epoch to epoch."""

    def __init__(self, dataset, size, world=1, accumulate=1, state=None, strict=True, **options):
        options = {"accumulate": accumulate, "world_size": world, "collate": numbers, **HERE, **options}
        self.ranks = [dataset.loader(size, rank=rank, **options) for rank in range(world)]
        self.accumulate = accumulate
        for loader in self.ranks if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)), strict)

    def batches(self, count=None):
        """Those of all ranks together, to the epoch's end at most."""
        found = [list(islice(loader, count)) for loader in self.ranks]
        return [list(chain(*(own[at] for own in found if at < len(own)))) for at in range(len(found[0]))]

    def steps(self, count):
        found = []
        while len(found) < count * self.accumulate:
            found += self.batches(count * self.accumulate - len(found))
        return [list(chain(*found[at : at + self.accumulate])) for at in range(0, len(found), self.accumulate)]

    def state(self):
        states = [loader.state_dict() for loader in self.ranks]
        assert all(own == states[0] for own in states)
        return states[0]


def check_shares(steps, source_of, weights, slack):
    """Over every stretch of steps."""
    for source, weight in weights.items():
        errors = np.cumsum([0, *(sum(source_of(n) == source for n in step) - weight * len(step) for step in steps)])
        assert np.ptp(errors) <= slack, source


def check_no_early_repeats(steps, members):
    """A step's samples come at once, so a pass may end within one."""
    counts = Counter(dict.fromkeys(members, 0))
    for step in steps:
        counts.update(n for n in step if n in counts)
        assert max(counts.values()) - min(counts.values()) <= 1


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setenv("SHARDMR_CLUSTER", "inline")
    monkeypatch.setattr(source_order, "WINDOW_SHARDS", 4)
    monkeypatch.setattr(source_order, "_LEAST_WINDOW_SHARDS", 3)
    for name in ("_BLOCK_SAMPLES", "_WHOLE_SAMPLES", "_MOST_SAMPLES"):
        monkeypatch.setattr(f"shardmr.loader.order.plan.{name}", 150)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("count", [1, 2, 5, 37, 1000])
def test_turns_follow_the_weights_from_any_point(count, seed):
    weights = np.random.default_rng(count).lognormal(0, 2, count) * (np.arange(count) != 3)
    turns = Interleave(weights, seed)
    sources, before = turns.at(np.arange(10**9, 10**9 + 3000))
    counts = turns.counts(10**9)
    for source, had in zip(sources, before, strict=True):
        assert counts[source] == had
        counts[source] += 1
    assert (counts == turns.counts(10**9 + 3000)).all()
    assert np.abs(counts - turns.counts(10**9) - 3000 * weights / weights.sum()).max() < (2.5 if seed is None else 4.5)


WAYS = {
    "plain": {}, "full": {"shuffle": "full"}, "in order": {"shuffle": False}, "buckets": {"bucket_by": "kind"},
    "lengths": {"length": "size"}, "max_total": {"length": "size", "max_total": 100}, "split": {}, "whole": {},
}  # fmt: skip


def prepared(dataset, way):
    return dataset.pack_sequences("ids.npy", 48, split=way == "split") if way in ("split", "whole") else dataset


def run_of(dataset, way, size, world=1, accumulate=1, state=None, strict=True, **options):
    """`size` is the global batch's."""
    options = {**WAYS[way], **options}
    if "max_total" in options:
        options["max_total"], size = 100 * size / world / accumulate, None
    return Run(
        prepared(dataset, way), size and size // world // accumulate, world, accumulate, state, strict, **options
    )


def items_of(samples, way):
    return (
        [100 * n + 1 + at for n in samples for at in range(length_of(n))]
        if way in ("split", "whole")
        else list(samples)
    )


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_steps_are_the_same_on_any_ranks_and_accumulation_and_after_a_resume(seed):
    rng, way = random.Random(seed), list(WAYS)[seed % len(WAYS)]
    data = rows(0, rng.randint(300, 600))
    data = rng.choice(
        [data, data.where(lambda columns: columns["kind"] != 1), smr.mix([data, rows(1000, 200)], [3, 1])]
    )
    options = {"seed": seed, **rng.choice([{}, {}, {"balance": "kind"}, {"weights": "size"}])}
    expected, state, found = run_of(data, way, 8, **options).steps(120), None, []
    while len(found) < 120:
        run = run_of(data, way, 8, *rng.choice([(1, 1), (2, 1), (2, 2), (1, 4), (4, 2)]), state, **options)
        found += run.steps(min(rng.randint(0, 40), 120 - len(found)))
        state = run.state()
    assert found == expected


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_an_epoch_gives_each_sample_once_whatever_changes(seed):
    rng, way = random.Random(seed), list(WAYS)[seed % len(WAYS)]
    count, excluded, state, found = 400, set(), None, []
    for is_last in [False] * rng.randint(1, 5) + [True]:
        data = rows(0, count).subset([f"k{n}" for n in excluded], exclude=True) if excluded else rows(0, count)
        world, accumulate = (1, 1) if is_last else rng.choice([(1, 1), (2, 1), (1, 2)])
        run = run_of(data, way, rng.choice([4, 6, 8]), world, accumulate, state, False, drop_last=False, seed=seed)
        left = len(run.ranks[0]) - run.ranks[0].step
        batches = run.batches(None if is_last else rng.randint(1, max(left // 4, 1)))
        assert not is_last or len(batches) == left
        assert not set(chain(*batches)) & set(items_of(excluded, way))
        found += chain(*batches)
        state, count = run.state(), count + rng.choice([0, 0, 100]) * (not is_last)
        excluded |= set() if is_last else set(rng.sample(range(400), rng.choice([0, 30])))
    assert len(found) == len(set(found)) and set(found) >= set(items_of(set(range(count)) - excluded, way))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_mix_keeps_its_shares_and_repeats_nothing_early_whatever_changes(seed):
    rng = random.Random(seed)
    sizes = {name: rng.choice([7, 60, 300, 700]) for name in range(4)}
    sources = {f"s{name}": rows(1000 * name, size) for name, size in sizes.items()}
    options = {"seed": seed, "shuffle": rng.choice([True, True, "full"]), "drop_last": rng.random() < 0.7}
    state, steps, lengths = None, [], []
    for _ in range(8):
        chosen = {name: sources[name] for name in ["s0", *rng.sample(["s1", "s2", "s3"], rng.randint(1, 3))]}
        weights = [1 + rng.random(), *(rng.choice([0, 0.02, 1, 3]) for _ in range(len(chosen) - 1))]
        mixed = smr.mix(chosen, weights, until="all" if min(sizes.values()) < 300 else "first")
        run = Run(mixed, rng.choice([2, 3]), rng.randint(1, 1 + options["drop_last"]), 1, state, False, **options)
        steps += (own := run.steps(rng.randint(1, 150)))
        check_shares(
            own, lambda n: f"s{n // 1000}", dict(zip(chosen, np.divide(weights, sum(weights)), strict=True)), 3
        )
        lengths.append(len(json.dumps(state := run.state())))
        assert +Counter(run.ranks[0].seen) == Counter(f"s{n // 1000}" for n in chain(*steps))
    for name, size in sizes.items():
        check_no_early_repeats(steps, range(1000 * name, 1000 * name + size))
    assert max(lengths) < 1100


def test_a_change_at_every_step_does_not_round_a_small_share_away():
    sources, state, steps = [smr.range(*own).map(lambda n: {"n": n}) for own in ((2000,), (2000, 2100))], None, []
    for step in range(150):
        run = Run(smr.mix(sources, [99 + step / 1000, 1]), 10, state=state, strict=False)
        steps, state = steps + run.steps(1), run.state()
    assert 8 <= sum(n >= 2000 for n in chain(*steps)) <= 22


@pytest.mark.parametrize("way", ["buckets", "lengths", "max_total", "split", "whole"])
def test_a_few_regrouped_steps_have_the_weights_before_and_after_a_change(way):
    sources, state, seen = [rows(0, 1500), rows(2000, 1500)], None, []
    for weight in (0.2, 0.7, 0.5):
        mixed = smr.mix([prepared(own, way) for own in sources], [1 - weight, weight])
        size = None if way == "max_total" else 8
        run = Run(mixed, size, state=state, strict=False, **WAYS[way])
        seen, state = seen + (steps := run.steps(30)), run.state()
        is_second = [np.greater_equal(step, items_of([2000], way)[0]) for step in steps]
        assert all(abs(np.concatenate(is_second[at : at + 10]).mean() - weight) < 0.15 for at in range(20))
    assert len(set(chain(*seen))) == len(list(chain(*seen)))


@pytest.mark.parametrize("option", ["balance", "weights"])
def test_classes_and_weights_hold_over_every_stretch_and_epoch(option):
    values = [1] * 500 + [2] * 90 + [7] * 10
    data = smr.from_items([{"n": n, "v": value} for n, value in enumerate(values)], samples_per_shard=20)
    steps = Run(data, 8, 2, **{option: "v"}).steps(200)
    shares = {value: 1 / 3 if option == "balance" else value * values.count(value) / sum(values) for value in (1, 2, 7)}
    check_shares(steps, values.__getitem__, shares, 2)
    for value in shares:
        check_no_early_repeats(steps, [n for n in range(600) if values[n] == value])


def test_many_classes_do_not_always_share_their_steps():
    data = smr.from_items([{"n": n, "v": n % 64} for n in range(640)])
    assert len({frozenset(n % 64 for n in step) for step in Run(data, 8, balance="v").steps(80)}) > 60


def test_neighbouring_steps_are_as_unlike_as_under_a_full_shuffle(tmp_path, monkeypatch):
    monkeypatch.setattr(source_order, "WINDOW_SHARDS", 256)
    data = smr.read(make_shards(tmp_path, [1000] * 10)).map(lambda sample: {"n": int(sample["cls"]) // 50})

    def shared(shuffle):
        steps = list(map(set, Run(data, 32, shuffle=shuffle).batches()))
        return np.mean([len(one & other) / len(other) for one, other in pairwise(steps)])

    assert shared(True) < shared("full") + 0.01


def test_each_rank_has_the_weights():
    run = Run(smr.mix([rows(0, 900), rows(1000, 900)], [3, 1], each_rank=True), 8, 4)
    assert {sum(n >= 1000 for n in batch) for loader in run.ranks for batch in loader} <= {1, 2, 3}


def test_short_and_long_samples_are_left_over_alike():
    data = smr.from_items([{"n": n, "size": 10 if n < 99 else 50} for n in range(198)])
    run = Run(data, None, length="size", max_total=200)
    left = Counter(n < 99 for _ in range(150) for n in set(range(198)) - set(chain(*run.batches())))
    assert 0.5 < left[True] / left[False] < 2


def test_nested_mixes_have_names_and_their_own_ends():
    books = smr.mix({"old": rows(1000, 10), "new": rows(2000, 30)}, until="all")
    run = Run(
        smr.mix({"web": rows(0, 500), "books": books, "code": rows(3000, 9)}, {"web": 2, "code": 0, "books": 1}), 6
    )
    assert len(run.batches()) == 30 and run.ranks[0].seen == {"web": 120, "books/old": 30, "books/new": 30, "code": 0}
    with pytest.raises(smr.ShardmrError, match=r"\['wbe'\].*\['web'\]"):
        smr.mix({"web": books}, {"wbe": 1})


@pytest.mark.parametrize("way", ["plain", "lengths", "split"])
def test_a_step_can_be_looked_at_without_moving(way):
    def drawn(sample, rng):
        return {**sample, "draw": rng.random()}

    data = prepared(smr.mix([rows(0, 200), rows(1000, 100)], [2, 1]), way).random_map(drawn)
    options = {
        "world_size": 2,
        "accumulate": 2,
        "collate": lambda own: (numbers(own), own[0]["draw"]),
        **WAYS[way],
        **HERE,
    }
    ranks = [data.loader(3, rank=rank, **options) for rank in range(2)]
    epochs = [[list(loader) for loader in ranks] for _ in range(2)]
    next(iter(ranks[1]))
    state = ranks[1].state_dict()
    for epoch, step in [(0, 0), (1, 7), (0, len(epochs[0][0]) - 1)]:
        assert ranks[1].batch_at(step, epoch) == epochs[epoch][1][step]
        found = [n // 100 if way == "split" else n for own in epochs[epoch] for n in own[step][0]]
        assert set(ranks[1].keys_at(step, epoch)) == {f"k{n}" for n in found}
    assert ranks[1].state_dict() == state
    with pytest.raises(smr.ShardmrError, match="has no step 9999"):
        ranks[0].keys_at(9999)


@pytest.mark.parametrize("options", [{"pad_last": True}, {}])
@pytest.mark.parametrize("count", [3, 25, 29, 36])
def test_evaluation_with_accumulation_counts_each_sample_once(count, options):
    run, found = Run(rows(0, count), 3, 2, 2, shuffle=False, drop_last=False, **options), []
    for loader in run.ranks:
        length, batches = len(loader), [batch[: loader.valid] for batch in loader]
        found += chain(*batches)
        assert len(batches) == length
    assert sorted(found) == list(range(count)) and run.ranks[0].seen == {0: count}


def test_what_differs_is_named():
    def mixed(weights=(1, 1), first=0):
        return smr.mix({"web": rows(first, 200), "code": rows(1000, 200)}, weights)

    (run := Run(mixed(), 2, 3, 2)).batches(3)
    for dataset, size, accumulate, strict, words in [
        (mixed((1, 3)), 12, 1, True, r"weights \{'web': 0.5, 'code': 0.5\}, and not \{'web': 0.25"),
        (mixed(first=1), 12, 1, True, "other data for the source 'web'"),
        (mixed(first=1), 12, 1, False, "shards of this state for the source 'web'"),
        (mixed(), 1, 5, True, "ranks that divides 12"),
        (mixed(), 12, 1, True, "within a step of 2 batches"),
    ]:
        with pytest.raises(smr.ShardmrError, match=words):
            Run(dataset, size, 1, accumulate, run.state(), strict)


CHECKPOINTED = """
import itertools, json, sys
import torch.distributed as dist, torch.distributed.checkpoint as dcp
import shardmr as smr

rank, world, size, weight = map(int, sys.argv[1:])
dist.init_process_group("gloo", init_method=f"file://{sys.path[0] or '.'}/meeting-{world}", rank=rank, world_size=world)
data = smr.mix({"a": smr.read("a/").map(lambda own: int(own["cls"])), "b": smr.range(-300, 0)}, [weight, 1])
loader = data.loader(size, workers=0, format="numpy")
if world == 2:
    loader.load_state_dict(json.load(open("earlier.json")), strict=False)
    next(iter(loader))
    dcp.save({"loader": loader}, checkpoint_id="saved")
else:
    dcp.load({"loader": loader}, checkpoint_id="saved")
print(json.dumps([batch.tolist() for batch in itertools.islice(loader, 20)]))
"""


def test_torchs_distributed_checkpoint_keeps_a_changed_state_for_other_ranks(tmp_path, monkeypatch):
    monkeypatch.undo()
    first = smr.mix({"a": smr.read(make_shards(tmp_path / "a", [100] * 3)), "b": smr.range(-300, 0)}).loader(
        5, collate=len, **HERE
    )
    list(islice(first, 9))
    (tmp_path / "earlier.json").write_text(json.dumps(first.state_dict()))
    (tmp_path / "run.py").write_text(CHECKPOINTED)

    def steps(world):
        options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}}
        ranks = [
            subprocess.Popen([sys.executable, "run.py", *map(str, (n, world, 6 // world, 2))], **options)
            for n in range(world)
        ]
        found = [json.loads(own.communicate()[0].splitlines()[-1]) for own in ranks]
        return [list(chain(*step)) for step in zip(*found, strict=True)]

    assert steps(2) == steps(1)


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(tmp_path):
    script = """
import os, shardmr as smr
loader = smr.range(400).map(lambda n: n).loader(4, workers=1, format="numpy")
next(batches := iter(loader))
for attempt in (lambda: next(batches), lambda: list(loader)):
    if not (child := os.fork()):
        try:
            attempt()
        except smr.ShardmrError as error:
            print("forked" in str(error), flush=True)
        os._exit(0)
    os.waitpid(child, 0)
print(len(list(batches)))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).stdout.split() == [
        b"True",
        b"True",
        b"99",
    ]


def test_a_state_of_an_earlier_release_hands_over_to_todays_order(tmp_path):
    from shardmr.loader.order import released

    data = smr.mix([rows(0, 120), rows(1000, 120)])
    old = released.released_state(released.EpochPlan(data.loader(8, **HERE)._shards, 8, 0, 0), 5, 1)
    del old["mix"]  # as torch.distributed.checkpoint gives it back
    expected, run = Run(data, 8, state=old).steps(55), Run(data, 2, 2, 2, old)
    assert run.steps(10) + (run := Run(data, 4, 1, 2, run.state())).steps(45) == expected
    assert expected[25:] == Run(data, 8).steps(60)[30:] and run.ranks[0].seen == {0: 240, 1: 240}


def numbered(name, count):
    return smr.from_items([{"__key__": f"{name}{n}", "n": n} for n in range(count)], samples_per_shard=50)


@pytest.mark.parametrize(("weights", "world", "size"), [((1, 1), 2, 1), ((4, 1), 4, 4), ((5, 3, 1), 3, 2)])
def test_each_rank_gets_the_weights(weights, world, size):
    mixed = smr.mix([numbered(name, 400 * weight) for name, weight in zip("abc", weights, strict=False)], weights)
    for rank in range(world):
        loader = mixed.loader(size, rank=rank, world_size=world, workers=0, format="numpy")
        names = [key[0] for batch in loader for key in batch["__key__"]]
        counts = [names.count(name) for name in "abc"[: len(weights)]]
        assert counts == pytest.approx([400 * own / world for own in weights], rel=0.06)


@pytest.mark.parametrize(
    "then",
    [
        lambda mixed: mixed.subset(["a7"], exclude=True),
        lambda mixed: mixed.flat_map(lambda sample: [sample] * (sample["__key__"] != "a7")),
    ],
)
def test_a_step_after_a_mix_does_not_keep_one_draw_of_it(then, monkeypatch):
    monkeypatch.setenv("SHARDMR_CLUSTER", "inline")
    mixed = smr.mix({"a": numbered("a", 120), "b": numbered("b", 40)})
    loader = then(mixed).loader(8, workers=0, format="numpy")
    keys = {key for _ in range(4) for batch in loader for key in batch["__key__"]}
    assert len(keys) == 159 and "a7" not in keys and loader.seen == {"a": 160, "b": 160}
    with pytest.raises(smr.ShardmrError, match='No sample of the mix has the key "c7"'):
        len(mixed.subset(["c7"], exclude=True).loader(8))
