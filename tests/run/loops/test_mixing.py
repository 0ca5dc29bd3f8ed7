import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_shards

import shardmr as smr


def test_weights_hold_and_the_seed_fixes_the_draws():
    sources = [smr.from_items([name]).repeat() for name in "abc"]
    first, again, other = (list(smr.mix(sources, [3, 1, 0], seed).take(2000)) for seed in (0, 0, 1))
    assert first == again != other and 1420 < first.count("a") < 1580 and "c" not in first


def test_a_mix_ends_with_its_first_dataset_or_with_all():
    short, long = smr.range(10), smr.range(100, 200)
    first, every = list(smr.mix([short, long])), list(smr.mix([short, long], until="all"))
    assert first[-1] == 9 and len(set(first)) == len(first) < 50
    assert set(every) == {*short, *long}
    with pytest.raises(smr.ShardmrError, match="no samples"):
        list(smr.mix([short, smr.range(0)]))


def batches(dataset, size, **options):
    loader = dataset.loader(size, workers=0, format="numpy", **options)
    return loader, lambda: [batch.tolist() for batch in loader]


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 5), st.sampled_from(["first", "all"]), st.integers(0, 9))
def test_a_loader_takes_each_datasets_share_and_resumes_on_other_ranks(left, right, weight, until, stop):
    sources = [smr.range(left, samples_per_shard=7), smr.range(right, samples_per_shard=11).map(lambda n: -1 - n)]
    mixed = smr.mix(sources, [weight, 1], until=until)
    loader, epoch = batches(mixed, 4, drop_last=False)
    whole = epoch()
    drawn = collections.Counter(n for batch in whole for n in batch)
    ours = sum(count for n, count in drawn.items() if n >= 0)
    assert len(whole) == len(loader) and abs(ours - weight * (drawn.total() - ours)) <= weight
    assert max(drawn.values()) == 1 if until == "first" else len(drawn) == left + right

    loader, _ = batches(mixed, 4)
    if not len(loader):
        return
    stop = min(stop, len(loader))
    assert [batch.tolist() for _, batch in zip(range(stop), loader, strict=False)] == whole[:stop]
    halves = [batches(mixed, 2, rank=rank, world_size=2) for rank in (0, 1)]
    for half, _ in halves:
        half.load_state_dict(loader.state_dict())
    assert [a + b for a, b in zip(*(rest() for _, rest in halves), strict=True)] == whole[stop : len(loader)]


def test_every_batch_has_the_weights_and_epochs_go_on_through_the_larger_dataset(tmp_path):
    stored = smr.read(make_shards(tmp_path, [300, 500, 100])).map(lambda sample: int(sample["cls"]))
    mixed = smr.mix([stored, smr.range(-100, 0)], [3, 1])
    loader, epoch = batches(mixed, 20)
    found = [batch for _ in range(3) for batch in epoch()]
    assert all(4 <= sum(n < 0 for n in batch) <= 6 for batch in found)
    assert sorted(n for batch in found for n in batch if n >= 0) == list(range(900))
    with pytest.raises(smr.ShardmrError, match="mix weights"):
        batches(smr.mix([stored, smr.range(-100, 0)]), 20)[0].load_state_dict(loader.state_dict())


def test_a_repeated_mix_has_new_draws_and_runs_its_ops_once():
    calls = []
    sides = [smr.range(first, first + 20).map(lambda n: calls.append(n) or n) for first in (0, 100)]
    first, second = map(list, smr.mix(sides, until="all").repeat(2).iter_epochs())
    assert first != second and set(first) == set(second) and len(calls) == 40
