"""Repeats, windows and splits."""

import collections
import logging
import os
import pickle
import threading
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import INLINE, children, keys, make_shards, stops_between, until

import shardmr as smr


def noting(log):
    def note(sample):
        with open(log, "a") as file:
            print(os.getpid(), file=file)
        return sample

    return note


def calls(log):
    return log.read_text().split() if log.exists() else []


@pytest.mark.parametrize("is_windowed", [False, True])
def test_ops_before_a_repeat_run_once_and_those_after_every_epoch(tmp_path, client, is_windowed):
    numbers = smr.range(12, samples_per_shard=3)
    numbers = numbers.window(2, client=client) if is_windowed else numbers
    dataset = numbers.map(noting(tmp_path / "a")).repeat(3).random_map(lambda n, rng: (n, rng.random())).shuffle(12)
    epochs = [list(epoch) for epoch in dataset.map(noting(tmp_path / "b")).iter_epochs()]
    assert (len(calls(tmp_path / "a")), len(calls(tmp_path / "b"))) == (12, 36)
    assert len({tuple(n for n, _ in epoch) for epoch in epochs}) == 3
    assert len({draw for epoch in epochs for _, draw in epoch}) == 36
    assert sorted(dataset) == sorted(pair for epoch in epochs for pair in epoch)
    assert (str(os.getpid()) in calls(tmp_path / "a") + calls(tmp_path / "b")) != is_windowed


def test_a_bare_read_is_read_again_unless_it_is_fully_executed(tmp_path, web):
    make_shards(tmp_path, [50], 1000)
    sent = []
    for prepare in (lambda d: d, lambda d: d.fully_executed()):
        web.sent = 0
        assert len(list(prepare(smr.read(f"{web.url}/in-000.tar")).repeat(3))) == 150
        sent.append(round(web.sent / (tmp_path / "in-000.tar").stat().st_size))
    assert sent == [3, 1]


def test_an_endless_repeat_goes_on_unless_it_is_empty():
    assert list(smr.range(2).repeat().take(5)) == [0, 1, 0, 1, 0]
    assert list(smr.range(0).repeat()) == list(smr.range(3).filter(lambda _: False).repeat()) == []


def test_batches_span_epochs_unless_the_epochs_are_taken_apart():
    batches = smr.range(5).repeat(2).batch(3)
    assert list(map(len, batches)) == [3, 3, 3, 1]
    assert [list(map(len, epoch)) for epoch in batches.iter_epochs()] == [[3, 2], [3, 2]]


def test_an_epoch_is_never_empty_in_silence():
    assert [list(epoch) for epoch in list(smr.range(3).repeat(2).repeat(2).iter_epochs())] == [[0, 1, 2]] * 4
    epochs = smr.range(3).repeat().iter_epochs()
    first = next(epochs)
    left_early = iter(first)
    assert (next(left_early), list(next(epochs))) == (0, [0, 1, 2])
    for again in (left_early, first):
        with pytest.raises(smr.ShardmrError, match="epoch"):
            list(again)


def test_windows_repeat_or_span_epochs_and_bound_a_shuffle():
    numbers = smr.range(5, samples_per_shard=1)
    for dataset, expected in {
        numbers.window(2).repeat(2): [[0, 1], [2, 3], [4]] * 2,
        numbers.repeat(2).rewindow(2): [[0, 1], [2, 3], [4]] * 2,
        numbers.repeat(2).rewindow(2, preserve_epoch=False): [[0, 1], [2, 3], [0, 4], [1, 2], [3, 4]],
    }.items():
        assert [sorted(window) for window in dataset.shuffle().iter_windows()] == expected


def test_a_window_stays_within_its_bytes_but_holds_a_shard_and_is_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "shardmr"):
        dataset = smr.read(make_shards(tmp_path, [4, 4, 4, 39, 4])).window(bytes_per_window=25_000)
    assert "4 windows: 10.2 kB min, 81.9 kB max, 30.7 kB mean" in caplog.text
    assert [len(list(window)) for window in dataset.iter_windows()] == [8, 4, 39, 4]


def test_a_windowed_loop_runs_ahead_by_a_window_a_stage_and_stops_when_left(tmp_path, client):
    log = tmp_path / "log"
    numbers = iter(smr.range(1000, samples_per_shard=5).map(noting(log)).window(2, client=client))
    next(numbers)
    stops_between(20, 20, lambda: len(calls(log)))
    numbers.close()
    until(lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))


def test_a_windowed_loop_starts_and_ends_its_own_cluster_and_reports_errors():
    processes, threads = children(), set(threading.enumerate())
    endless = smr.from_generator(lambda: iter(range(10**9))).window(1).map(lambda n: 1 // (n - 1500) * 0 + n)
    with pytest.raises(smr.ShardmrError, match="ZeroDivisionError"):
        for number, value in enumerate(endless):
            assert number == value
    assert number == 999 and children() <= processes
    until(lambda: not {"shardmr-feed", "shardmr-work"} & {each.name for each in set(threading.enumerate()) - threads})


CHAINS = {
    "plain": lambda d: d,
    "filtered": lambda d: d.filter(lambda n: n % 3),
    "skipped": lambda d: d.skip(2).map(lambda n: -n),
    "split twice": lambda d: d.split(2, equal=True)[1],
    "windowed": lambda d: d.window(2, client="inline").shuffle(),
    "mixed": lambda d: smr.mix([smr.range(100, 109), smr.range(200, 209)]),
}


@given(st.integers(0, 40), st.integers(1, 9), st.integers(1, 5), st.booleans(), st.sampled_from(list(CHAINS)))
def test_pieces_are_disjoint_and_whole(count, per_shard, n, equal, chain):
    dataset = CHAINS[chain](smr.range(count, samples_per_shard=per_shard))
    pieces, whole = [list(piece) for piece in dataset.split(n, equal)], list(dataset)
    found = collections.Counter(value for piece in pieces for value in piece)
    assert len(pieces) == n and found <= collections.Counter(whole)
    assert list(map(len, pieces)) == [len(whole) // n] * n if equal else found.total() == len(whole)


@pytest.mark.parametrize("equal", [False, True])
def test_pieces_travel_to_dask_tasks_and_nothing_is_done_twice(tmp_path, client, equal):
    dataset = smr.read(make_shards(tmp_path / "in", [5, 9, 3, 7])).window(2, client="inline")
    pieces = dataset.filter(noting(tmp_path / "log")).repeat(2).split(3, equal)
    found = smr.distributed_map_unordered(keys, [(piece,) for piece in pieces], client=client)
    assert sorted(key for piece in found for key in piece) == sorted(2 * [f"s{n:05d}" for n in range(24)])
    assert len(calls(tmp_path / "log")) == 24


def test_a_piece_holds_only_its_own_samples():
    pieces = smr.range(100).map(lambda n: bytes([n]) * 1000).skip(0).split(10)
    assert len(pickle.dumps(pieces[0]._source)) < 15_000


def test_equal_pieces_can_be_loaded_and_written(tmp_path):
    pieces = smr.read(make_shards(tmp_path / "in", [5, 9, 3])).split(2, equal=True)
    for number, piece in enumerate(pieces):
        loaded = [key for batch in piece.loader(2, workers=0, format="numpy") for key in batch["__key__"]]
        written = piece.write(tmp_path / f"out{number}", **INLINE).dataset
        assert sorted(loaded) == keys(piece) == keys(written) and piece.count() == 8


def test_an_epoch_outlives_the_loop_that_gave_it():
    dataset = smr.range(6, samples_per_shard=2).repeat().shuffle(6).prefetch(2)
    assert sorted(next(dataset.iter_epochs())) == list(range(6))
    assert [list(epoch) for epoch in list(islice(dataset.iter_epochs(), 2))] == [
        list(dataset.skip(n).take(6)) for n in (0, 6)
    ]


def test_pieces_that_were_computed_keep_their_epochs_and_are_equal():
    pieces = smr.range(9).repeat(3).filter(lambda n: n).batch(4).unbatch().split(2, equal=True)
    assert [[len(list(epoch)) for epoch in piece.iter_epochs()] for piece in pieces] == [[4, 4, 4]] * 2


def draw(n, rng):
    return int(rng.integers(10**9))


def test_random_ops_before_repeat_have_new_draws_and_earlier_ops_run_once():
    calls = []
    counted = smr.range(20).map(lambda n: calls.append(n) or n)
    assert len(set(counted.random_map(draw).map(int).repeat(3))) == 60 and len(calls) == 20
    epochs = list(map(list, counted.shuffle(20).repeat(3).iter_epochs()))
    assert len(set(map(tuple, epochs))) == 3 and len(calls) == 40
    assert len(set(counted.random_map(draw).repeat(2).repeat(2))) == 80
    assert len(set(counted.random_map(draw).cache().repeat(3))) == 20  # as asked
