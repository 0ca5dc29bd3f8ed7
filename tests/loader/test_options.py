import json
import os
import signal
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import INLINE, held_before_its_last_shard

import shardmr as smr

JOB = {**INLINE, "pool": 0}
HERE = {"workers": 0, "format": "numpy"}
COUNT = 230


def length_of(n):
    return 1 + n * 7 % 11


def items(first=0, count=COUNT):
    samples = [
        {
            "__key__": str(n),
            "cls": n,
            "ids.npy": np.full(length_of(n), n + 1),
            "json": {"w": n % 4, "kind": "ab"[n % 5 == 0]},
        }
        for n in range(first, first + count)
    ]
    return smr.from_items(samples, samples_per_shard=40)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    return [items(first).write(folder / str(first), **JOB).dataset for first in (0, 1000)]


def drawn(sample, rng):
    if sample["cls"] % 1000 == 77 and os.environ.get("HAS_BAD_SAMPLE"):
        raise ValueError("a bad sample")
    return sample["cls"], int(rng.integers(2**40))


def ranks_of(dataset, world, size=12, **options):
    sizes = (
        {"batch_size": None, "max_total": size * 6 / world}
        if options.pop("by_total", 0)
        else {"batch_size": size // world}
    )
    return [dataset.loader(rank=rank, world_size=world, **sizes, **HERE | options) for rank in range(world)]


def steps_of(loaders, count=None):
    """The samples that count in each global batch, as (number, draw)."""
    ranks = [
        [list(zip(*(own[: loader.valid].tolist() for own in batch), strict=True)) for batch in islice(loader, count)]
        for loader in loaders
    ]
    return [sorted(pair for batch in step for pair in batch) for step in zip(*ranks, strict=True)]


def flat(steps):
    return sorted(pair for step in steps for pair in step)


@settings(max_examples=70)
@given(st.data())
def test_any_options_are_exact_on_any_ranks_and_resume_at_any_step(shards, data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    is_subset, is_mix, packs = one_of(False, True), one_of(False, False, True), one_of(None, None, None, True, False)
    options = {"shuffle": one_of(True, False, "full"), "seed": one_of(0, 1)}
    options |= one_of({}, {"drop_last": False}, {"drop_last": False, "pad_last": True})
    options |= one_of({}, {}, {"weights": "json.w"}, {"balance": "json.kind"})
    if packs is None:
        options |= one_of({}, {"bucket_by": "json.kind"}) | one_of({}, {"on_error": "replace"})
        options |= one_of({}, {"length": "ids.npy"}, {"length": "ids.npy", "by_total": True})
    sources = [own.where(lambda c: c["cls"] % 3 > 0) if is_subset else own for own in shards[: 1 + is_mix]]
    dataset = (smr.mix(sources, each_rank=one_of(False, True)) if is_mix else sources[0]).decode()
    if packs is not None:
        dataset = dataset.pack_sequences("ids.npy", 16, packs).map(
            lambda row: {"cls": hash(tuple(row["ids.npy"].tolist()))}
        )
    dataset = dataset.random_map(drawn)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HAS_BAD_SAMPLE", "1" * ("on_error" in options))
        (alone,), before, after = (ranks_of(dataset, world, **options) for world in (1, one_of(2, 3), one_of(1, 2)))
        length, expected = len(alone), steps_of([alone])
        assert [len(loader) for loader in before] == [length] * len(before) and len(expected) == length
        head = steps_of(before, stop := data.draw(st.integers(0, length - 1)))
        for loader in after:
            loader.load_state_dict(json.loads(json.dumps(before[-1].state_dict())))
        steps = head + steps_of(after)
    is_uneven = options.get("drop_last") is False and "pad_last" not in options  # a short batch may borrow
    assert (
        len(steps) == length
        and flat(steps) == flat(expected)
        and steps[: -4 * is_uneven or None] == expected[: -4 * is_uneven or None]
    )
    assert len(head) == stop and ("on_error" in options or len(set(flat(steps))) == len(flat(steps)))
    if packs is not None:
        return
    given_numbers = [number for number, _ in flat(steps)]
    kept = [n for first in (0, 1000)[: 1 + is_mix] for n in range(first, first + COUNT) if n % 3 or not is_subset]
    is_weighted = "weights" in options or "balance" in options
    assert set(given_numbers) <= {n for n in kept if (n % 4 or "weights" not in options)}
    if options.get("drop_last") is False and not is_mix:
        assert len(given_numbers) == len(kept) and (is_weighted or "on_error" in options or given_numbers == kept)
    for step in expected:
        assert "bucket_by" not in options or len({number % 5 == 0 for number, _ in step}) == 1
        assert "by_total" not in options or len(step) * max(length_of(number) for number, _ in step) <= 72


def test_weights_and_balance_give_their_shares_and_vary_by_epoch(shards):
    dataset = shards[0].decode().to_tuple("cls")
    weighted = dataset.loader(10, weights="json.w", **HERE)
    first, second = (Counter(n for batch in weighted for n in batch[0].tolist()) for _ in range(2))
    assert first != second and first.total() == COUNT and all(abs(first[n] - n % 4 / 1.5) < 1.1 for n in range(COUNT))
    balanced = np.array([batch[0] for batch in dataset.loader(46, balance="json.kind", **HERE)]) % 5 == 0
    assert abs(balanced.mean() - 0.5) < 0.04 and balanced.mean(1).min() > 0.25


def test_similar_lengths_waste_little_and_no_length_is_always_dropped():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 4000).astype(int) + 1
    dataset = smr.from_items([{"n": int(n)} for n in lengths]).to_tuple("n")
    for options in ({"batch_size": 16}, {"batch_size": None, "max_total": 4000}):
        loader = dataset.loader(length="n", **options, **HERE)
        batches = [batch[0] for _ in range(3) for batch in loader]
        assert sum(map(sum, batches)) / sum(len(own) * own.max() for own in batches) > 0.9
        assert (
            min(map(min, batches)) == lengths.min()
            and abs(np.corrcoef(range(99), [*map(max, batches[:99])])[0, 1]) < 0.4
        )


def test_each_rank_can_have_a_mixs_weights(shards):
    mixed = smr.mix(shards, [3, 1], each_rank=True).decode().to_tuple("cls")
    shares = [(batch[0] < 1000).mean() for loader in ranks_of(mixed, 2, 32) for batch in loader]
    assert min(shares) >= 0.6 and max(shares) <= 0.9


@pytest.mark.parametrize(
    "options", [{}, {"bucket_by": "json.kind"}, {"weights": "json.w"}, {"length": "ids.npy", "by_total": True}]
)
def test_changing_the_batch_size_twice_repeats_and_skips_nothing(shards, options):
    dataset, options = shards[0].decode().random_map(drawn), {**options, "drop_last": False}
    steps, state = [], None
    for size, world, count in ((12, 2, 5), (8, 1, 4), (8, 2, 2), (20, 2, None)):
        loaders = ranks_of(dataset, world, size, **options)
        for loader in loaders * bool(state):
            loader.load_state_dict(state, strict=count == 2)
        length = len(loaders[0])
        steps += steps_of(loaders, count)
        state = json.loads(json.dumps(loaders[0].state_dict()))
    unchanged = flat(steps_of(ranks_of(dataset, 1, **options)))
    assert len(steps) == length and [n for n, _ in flat(steps)] == [n for n, _ in unchanged]
    assert len(set(flat(steps))) == COUNT and ("weights" in options or flat(steps) == unchanged)
    assert (state["epoch"], state.get("changes", [])) == (1, [])


def test_shards_and_mix_weights_can_change_mid_epoch(shards, tmp_path):
    def changed(first, second):
        (old,), (new,) = (ranks_of(own.decode().random_map(drawn), 1, drop_last=False) for own in (first, second))
        head = steps_of([old], 5)
        with pytest.raises(smr.ShardmrError, match="strict=False"):
            new.load_state_dict(old.state_dict())
        new.load_state_dict(old.state_dict(), strict=False)
        return [[number for number, _ in flat(own)] for own in (head, steps_of([new]))]

    items().write(tmp_path, **JOB)
    few = smr.read(sorted(tmp_path.glob("*.tar"))[:3])
    head, rest = changed(few, smr.read(tmp_path))
    assert sorted(head + rest) == list(range(COUNT))
    head, rest = changed(smr.mix(shards, [1, 1]), smr.mix(shards, [3, 1]))
    assert len(set(head + rest)) == len(head + rest) and set(head + rest) > set(range(COUNT))
    assert abs(np.mean(np.array(rest) < 1000) - 0.75) < 0.01


def bad_or_deadly(sample):
    if sample["cls"] == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return sample["cls"], 1 // (sample["cls"] - 9)


def test_bad_and_deadly_samples_are_replaced_alike_in_children_and_on_a_cluster(shards, client):
    dataset = shards[0].take(24).decode().map(bad_or_deadly)
    runs = []
    for workers in (1, client):
        (loader,) = ranks_of(dataset, 1, 4, workers=workers, on_error="replace", max_failures=2)
        runs.append(steps_of([loader]))
        assert {(own.key, own.error[:17]) for own in loader.failures} >= {("9", "ZeroDivisionError")} and len(
            loader.failures
        ) == 2
    assert runs[0] == runs[1] and len(flat(runs[0])) == 24 and {n for n, _ in flat(runs[0])} == set(range(24)) - {5, 9}


def test_a_cluster_builds_the_same_buckets_rows_and_columns(shards, client):
    data = shards[0].with_columns(w="json.w").decode()
    for dataset, options in [
        (data.to_tuple("cls w"), {"bucket_by": "json.kind", "weights": "w"}),
        (data.pack_sequences("ids.npy", 16).to_tuple("ids.npy segments.npy"), {}),
        (data.to_tuple("cls"), {"collate": lambda samples: [np.array(samples) + np.random.randint(99)]}),
    ]:
        here, there = (
            [[own.tolist() for own in batch] for batch in dataset.loader(8, workers=workers, format="numpy", **options)]
            for workers in (0, client)
        )
        assert here == there


def test_a_running_job_gives_the_batches_of_the_finished_one(tmp_path):

    def loader(source, **options):
        return (
            source.where(lambda c: c["w"] > 0).decode().to_tuple("cls w").loader(4, length="ids.npy", **HERE | options)
        )

    with held_before_its_last_shard(items(), tmp_path, 6, columns={"w": "json.w"}) as running:
        with pytest.raises(smr.ShardmrError, match="need all the shards"):
            next(iter(loader(running, weights="w")))
        head = steps_of([live := loader(running)], 2)
    assert head + steps_of([live]) == steps_of([loader(smr.read(tmp_path))])


def test_collate_and_on_batch_run_in_order_and_repeat_after_a_resume(shards):
    import torch

    def collate(samples):
        return {"targets": [{"ids": sample["ids.npy"]} for sample in samples], "keys": [s["__key__"] for s in samples]}

    def on_batch(batch):
        return [own["ids"] * torch.rand(1) for own in batch["targets"]]

    first, second = (
        shards[0].decode().loader(3, workers=0, device="cpu", collate=collate, on_batch=on_batch) for _ in "ab"
    )
    state = torch.get_rng_state()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert all(map(torch.equal, next(iter(first)), next(iter(second)))) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "options, words",
    [
        ({"weights": lambda s: 5 - s["cls"]}, r'weights needs numbers of 0 or more.*-\d+ for sample "\d+"'),
        ({"weights": lambda s: float("nan")}, r"nan for sample"),
        ({"weights": "json.kind"}, r'column "json.kind" is \'b\' for sample'),
        ({"weights": lambda s: 0}, "the weight 0"),
        ({"bucket_by": "shape"}, 'no column or field "shape"'),
        (
            {"batch_size": None, "length": "ids.npy", "max_total": 10},
            r'Sample "\d+".*length 11 in the column "ids.npy"',
        ),
        ({"max_total": 10, "length": "cls"}, "max_total sets the size"),
        ({"pad_last": True}, "drop_last=False"),
        ({"bucket_by": lambda s: s["cls"] == 7, "drop_last": False, "rank": 0, "world_size": 2}, "pad_last=True"),
        ({"max_failures": 3}, 'on_error="replace"'),
        ({"on_error": "skip"}, "must be"),
        ({"shuffle": "all"}, "must be"),
        ({"collate": list, "masks": "cls"}, "on_batch"),
        ({"collate": lambda samples: 1 / 0}, r'collate failed.*from "\d+" of .*ZeroDivision'),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_batch(shards, options, words):
    with pytest.raises(smr.ShardmrError, match=f"(?s){words}"):
        next(iter(shards[0].decode().loader(**{"batch_size": 4, **HERE, **options})))


def test_failures_are_errors_by_default_and_past_their_limit(shards):
    dataset = shards[0].decode().map(lambda sample: (1 // (sample["cls"] % 50),))
    for options, words in (({}, 'on_error="replace"'), ({"on_error": "replace", "max_failures": 3}, "bad sample 4")):
        with pytest.raises(smr.ShardmrError, match=words):
            list(dataset.loader(10, **options, **HERE))
    with pytest.raises(smr.ShardmrError, match="none is left to try"):
        next(iter(shards[0].map(lambda sample: 1 / 0).loader(2, on_error="replace", **HERE)))
