"""The sequence against plain oracles: what a pass holds, and that nothing but the data and the seed decides it."""

import os
import random
from collections import Counter

import numpy as np
import pytest
from stream_support import HERE, KINDS, keys, run, states, stored, text_of

import shardmr as smr

SEEDS = range(int(os.environ.get("TESTS_SEEDS", 10)))


def drawn(sample, rng):
    return {**sample, "draw": int(rng.integers(2**30))}


def global_draw(sample):
    return {**sample, "draw": (sample.get("draw"), random.random())}


def is_kept(sample):
    return int(sample["cls"]) % 10 < 3


def copies(sample):
    return [{**sample, "__key__": f"{sample['__key__']}_{n}"} for n in range(int(sample["cls"]) % 4)]


def unlucky(sample):
    return 1 / (int(sample["cls"]) % 7) and sample


def with_ids(sample):
    number = int(sample["cls"])
    return {**sample, "ids.npy": np.arange(number * 13 % 23) + 100 * number + 1}


def summed(batch):
    return {**batch, "draw": np.full(len(batch["cls"]), np.sum(batch["cls"]))}


OPS = [
    lambda data: data.random_map(drawn),
    lambda data: data.map(global_draw),
    lambda data: data.filter(is_kept),
    lambda data: data.flat_map(copies),
    lambda data: data.map(unlucky),
    lambda data: data.map(lambda sample: {"cls": int(sample["cls"])}).map_batches(summed, 3),
    lambda data: data.split_by_hash({"a": 0.8, "b": 0.2})["a"] if not data._ops else data,
]


def described(samples):
    return [
        (sample["__key__"], repr(sample.get("draw")), repr(sample.get("ids.npy", np.zeros(0)).tolist()))
        for sample in samples
    ]


def random_pipeline(rng, folder):
    def source(name):
        counts = [rng.randint(30, 90), *(rng.choice([0, 1, 20, 90]) for _ in range(rng.choice([0, 2, 9])))]
        data = stored(rng.choice(KINDS), folder / name, counts, name)
        for op in rng.sample(OPS, rng.randint(0, 2)):
            data = op(data)
        return data

    def packed(data):
        rows = data.map(with_ids).pack_sequences("ids.npy", 32, split=rng.random() < 0.5)
        return rng.choice(
            [
                rows,
                rows.random_map(drawn),
                rows.filter(lambda row: row["ids.npy"][0] % 3).flat_map(lambda row: [row, row]),
            ]
        )

    shape = rng.choice(["one", "one", "mix", "nested", "packed", "packed mix", "mix of packed"])
    if shape in ("one", "packed"):
        return source("a") if shape == "one" else packed(source("a"))
    weights = rng.choice([[1, 1], [9, 1], smr.Schedule({0: [1, 0], 50: [1, 3], 200: [0, 1]}, rng.random() < 0.5)])
    first, second = source("a"), smr.mix([source("b"), source("c")]) if shape == "nested" else source("b")
    mixed = smr.mix({"a": packed(first), "b": packed(second)} if shape == "mix of packed" else [first, second], weights)
    return packed(mixed) if shape == "packed mix" else rng.choice(OPS[:2])(mixed)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_ranks_workers_batches_and_resumes_give_one_sequence(seed, tmp_path):
    rng = random.Random(seed)
    data = random_pipeline(rng, tmp_path)
    options = {
        "seed": seed,
        "lanes": rng.choice([1, 4, 6, 12]),
        "buffer": rng.choice([10**5, 10**8]),
        "on_error": "skip",
        "collate": described,
    }
    found, state, failed = [], None, set()
    for _ in range(5):
        world, workers = rng.choice([1, 2, 3, 4]), 2 * (rng.random() < 0.06)
        more, streams = run(data, rng.randint(1, 9), rng.randint(1, 14), world, state, **options, workers=workers)
        found, state = found + more, states(streams)
        failed |= {(own.url, own.key) for stream in streams for own in stream.failures}
    expected, (whole,) = run(data, 1, len(found), **options)
    assert found == expected
    assert failed == {(own.url, own.key) for own in whole.failures}
    (last := data.stream(1, **HERE | options)).load_state_dict(state)
    assert (last.seen, last.passes) == (whole.seen, pytest.approx(whole.passes))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("counts", "lanes"), [([200], 1), ([200], 12), ([70, 0, 3, 127], 96), ([9] * 30 + [1], 3)])
def test_a_pass_has_each_sample_once_and_whole(kind, counts, lanes, tmp_path):
    """Where counts are not known, lanes end a pass at different times. So each lane's first pass is told by its draws."""
    data, total = stored(kind, tmp_path / "data", counts), sum(counts)
    found = run(data.random_map(drawn), total, 6, lanes=lanes, buffer=10**5 * lanes, collate=list)[0]
    texts = {int(sample["cls"]): sample["txt"] for sample in found}
    assert {n: (own.decode() if isinstance(own, bytes) else own).rstrip("\n") for n, own in texts.items()} == {
        n: text_of(n) for n in range(total)
    }
    assert len({(sample["__key__"], sample["draw"]) for sample in found}) == len(found)
    if kind in ("ours", "ours.zst", "parquet", "items"):
        for epoch in range(6):
            assert sorted(int(sample["cls"]) for sample in found[epoch * total :][:total]) == list(range(total))
    elif lanes == 1:
        assert sorted(int(sample["cls"]) for sample in found[:total]) == list(range(total))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_the_lanes_shares_of_a_pass_are_the_data(kind, seed, tmp_path):
    from shardmr.loader.stream.sources import StreamSource

    rng = random.Random(seed)
    counts, lanes = [rng.choice([1, 2, 40, 150]) for _ in range(rng.choice([1, 3, 9]))], rng.choice([2, 7, 96])
    source = StreamSource(stored(kind, tmp_path / "data", counts)._source, lanes)
    dealer = source.dealer(source.measure(), [1, 3, 8][seed], seed)
    for round in range(2):
        pieces = [piece for lane in range(lanes) for piece in dealer.pieces(round, lane)]
        blocks = [
            (own.part, block)
            for own in pieces
            for block in source.open(own.part).blocks(own, round, None, lambda: 9000)
        ]
        places = [(part, number) for part, block in blocks for number in block.numbers]
        assert len(places) == len(set(places)) == sum(counts) and not any(block.failures for _, block in blocks)


def test_the_fast_way_gives_the_same_as_the_careful_one(tmp_path):
    data = stored("tar", tmp_path / "data", [50] * 4).random_map(drawn).map(global_draw)
    ways = [{}, {"on_error": "skip"}, {"workers": 2}, {"workers": 2, "on_error": "skip"}]
    first, *others = (run(data, 16, 20, collate=described, **way)[0] for way in ways)
    assert all(first == own for own in others) and first != run(data, 16, 20, collate=described, seed=1)[0]


@pytest.mark.parametrize("weights", [(1, 1), (0.8, 0.2), (95, 1), (0.6, 0.3, 0.09, 0.01), (3, 5)])
def test_every_stretch_has_the_weights_and_no_source_keeps_to_some_lanes(weights, tmp_path):
    names, shares = "abcd"[: len(weights)], np.array(weights) / sum(weights)
    data = {name: stored("items", tmp_path / name, [960], name) for name in names}
    found, (stream,) = keys(smr.mix(data | {"b": data["b"].filter(is_kept)}, weights), 960, 8)
    assert stream.seen == Counter(key[0] for key in found)
    for name, share in zip(names, shares, strict=True):
        is_own = np.array([key[0] == name for key in found])
        ahead = np.cumsum(is_own - share)
        assert np.ptp(ahead) <= (2 if len(weights) == 2 else 3) and ahead.std() < 0.6
        assert np.ptp(is_own.reshape(-1, 96).sum(0)) <= 8


@pytest.mark.parametrize("interpolate", [False, True])
def test_a_schedule_moves_the_weights_in_a_stream_and_a_loop(interpolate, tmp_path):
    data = {name: stored("items", tmp_path / name, [3000], name) for name in "abc"}
    schedule = smr.Schedule({0: {"x": 0, "y": 1}, 2000: [1, 0], 1000: [1, 1]}, interpolate=interpolate)
    mixed = smr.mix({"x": data["a"], "y": smr.mix({"b": data["b"], "c": data["c"]}, [3, 1])}, schedule)
    found, (stream,) = keys(mixed, 100, 30, lanes=4)
    expected = [250, 750, 1000] if interpolate else [0, 500, 1000]
    for names, slack in (([key[0] for key in found], 2), ([sample["__key__"][0] for sample in mixed.take(3000)], 50)):
        assert [names[at : at + 1000].count("a") for at in (0, 1000, 2000)] == pytest.approx(expected, abs=slack)
    rest = 3000 - sum(expected)
    assert stream.seen == pytest.approx({"x": sum(expected), "y/b": 0.75 * rest, "y/c": 0.25 * rest}, abs=2)
    assert stream.passes == pytest.approx({name: count / 3000 for name, count in stream.seen.items()})
    with pytest.raises(smr.ShardmrError, match="Use stream"):
        mixed.loader(4)


def documents(first, count, length):
    rng = np.random.default_rng(first)
    sizes = rng.integers(1, 2 * length, count)
    return smr.from_items(
        [{"ids.npy": (first + n) * 1000 + np.arange(size)} for n, size in enumerate(sizes)], samples_per_shard=100
    )


def tokens_of(rows):
    return [row["ids.npy"][row["segments.npy"] > 0].tolist() for row in rows]


@pytest.mark.parametrize("split", [True, False])
def test_packed_weights_count_tokens_and_no_token_is_lost_or_repeated_as_they_change(split):
    short, long, extra = documents(1, 9900, 12), documents(10_000, 2000, 60), documents(20_000, 2000, 30)
    state, tokens = None, []
    for weights in ([1, 1, 0], [1, 3, 0], [1, 0, 1], [2, 1, 1]):
        mixed = smr.mix({"short": short, "long": long, "extra": extra}, weights).pack_sequences(
            "ids.npy", 128, split=split
        )
        rows, streams = run(mixed, 10, 20, 2, state, strict=False, lanes=4, collate=tokens_of)
        state, counts = states(streams), np.bincount(np.concatenate(rows) // 10**7, minlength=3)
        assert counts / counts.sum() == pytest.approx(np.array(weights) / sum(weights), abs=0.01 if split else 0.07)
        assert counts.sum() >= 128 * 400 * (1 if split else 0.97)
        tokens += np.concatenate(rows).tolist()
    stored_tokens = {token for data in (short, long, extra) for sample in data for token in sample["ids.npy"].tolist()}
    distinct = set(tokens)
    assert len(distinct) == len(tokens)
    assert all(token % 1000 == 0 or token - 1 in distinct for token in tokens)
    cut_off = sum(token + 1 in stored_tokens and token + 1 not in distinct for token in tokens)
    assert cut_off <= 4 * 3 * split  # one for each lane and source
    (whole := mixed.stream(1)).load_state_dict(state)
    assert list(whole.seen.values()) == np.bincount(np.array(tokens) // 10**7).tolist()


def test_sources_go_on_where_they_were_through_other_ops_weights_and_sources(tmp_path):
    a, b, c = (
        stored(kind, tmp_path / name, [300] * 3, name)
        for name, kind in zip("abc", ("tar", "parquet", "jsonl"), strict=True)
    )
    found, state = [], None
    for mixed in (
        a,
        smr.mix([a, b], [1, 3]),
        smr.mix([b.filter(is_kept), c]),
        smr.mix({"c": c, "a": a, "b": b}).map(global_draw),
    ):
        if state:
            with pytest.raises(smr.ShardmrError, match="strict=False"):
                keys(mixed, 4, 1, 1, state)
        more, streams = keys(mixed, 10, 6, 2, state, strict=False, lanes=4)
        found, state = found + more, states(streams)
    assert len(set(found)) == len(found) and streams[0].seen == Counter(key[0] for key in found)


@pytest.mark.parametrize(("kind", "files"), [("tar", 4), ("ours", 4), ("parquet", 4), ("jsonl", 4), ("tar.gz", 100)])
def test_a_filter_that_keeps_more_of_some_files_does_not_repeat_the_others(kind, files, tmp_path):
    def is_kept(sample):
        return int(sample["cls"]) % (1 if int(sample["cls"]) < 600 else 30) == 0

    data = stored(kind, tmp_path / "data", [2400 // files] * files).filter(is_kept)
    found = [int(key) for key in keys(data, 660, 1, lanes=12)[0]]
    assert len(set(found)) > 0.85 * 660 and sum(number >= 600 for number in found) < 1.6 * 60


@pytest.mark.parametrize("long", [30, 20_000])
def test_packed_weights_hold_from_the_start_however_long_the_samples_are(long):
    both = [smr.from_items([{"ids.npy": np.full(size, n)}] * 9) for n, size in enumerate((20, long))]
    stream = smr.mix(both, [9, 1]).pack_sequences("ids.npy", 64).stream(96, 12, **HERE)
    shares = np.array([batch["ids.npy"].mean() for batch in stream])
    assert shares.reshape(3, 4).mean(1) == pytest.approx(0.1, abs=0.025) and shares.mean() == pytest.approx(
        0.1, abs=0.01
    )
