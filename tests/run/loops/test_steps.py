"""The streaming ops give what plain Python gives, clean up after themselves, and refuse what makes no sense."""

import itertools
import os
import threading
import time
import traceback

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import INLINE, children, is_gone, keys, make_shards, read_tars, run_script, stops_between, until, upper

import shardmr as smr

small = st.integers(1, 5)
CALLS = st.sampled_from([None, 1, 3, smr.AUTOTUNE])
STEPS = st.one_of(
    small.map(lambda n: (lambda d: d.take(4 * n), lambda v: v[: 4 * n])),
    small.map(lambda n: (lambda d: d.skip(n), lambda v: v[n:])),
    small.map(lambda n: (lambda d: d.batch(n).unbatch(), list)),
    small.map(
        lambda n: (
            lambda d: d.batch(n, True).map(lambda b: b + 1).unbatch(),
            lambda v: [x + 1 for x in v[: len(v) // n * n]],
        )
    ),
    small.map(lambda n: (lambda d: d.filter(lambda x: x % 6 != n), lambda v: [x for x in v if x % 6 != n])),
    CALLS.map(lambda calls: (lambda d: d.map(lambda x: 3 * x, calls), lambda v: [3 * x for x in v])),
    st.sampled_from([1, 4, smr.AUTOTUNE]).map(lambda n: (lambda d: d.prefetch(n), list)),
    st.sampled_from([0, 200, 1e6]).map(lambda size: (lambda d: d.cache(max_bytes=size), list)),
    st.integers(0, 2).map(lambda n: (lambda d: d.repeat(n), lambda v: v * n)),
    small.map(lambda n: (lambda d: d.window(n, client="inline"), list)),
    st.just((lambda d: d.fully_executed(), list)),
)


@given(st.integers(0, 30), small, st.lists(STEPS, max_size=5))
def test_any_chain_equals_the_same_on_a_list(count, per_shard, steps):
    dataset, values = smr.range(count, samples_per_shard=per_shard), list(range(count))
    for on_dataset, on_list in steps:
        dataset, values = on_dataset(dataset), on_list(values)
    assert (list(dataset), list(dataset), dataset.count(**INLINE)) == (values, values, len(values))


@pytest.mark.parametrize("calls", [None, 2, smr.AUTOTUNE])
def test_interleave_has_the_order_of_tf_data(calls):
    dataset = smr.range(1, 6).interleave(lambda n: smr.from_items([n]).repeat(6), 2, calls, block_length=4)
    assert "".join(map(str, dataset)) == "111122221122333344443344555555"


@given(st.lists(st.integers(0, 6), max_size=7), small, CALLS, st.booleans())
def test_interleave_loses_nothing_and_threads_change_no_order(lengths, cycle, calls, ordered):
    def run(*settings, **more):
        inputs = smr.from_items(list(enumerate(lengths)))
        return list(inputs.interleave(lambda pair: [(pair[0], n) for n in range(pair[1])], cycle, *settings, **more))

    found = run(calls, ordered=ordered)
    assert sorted(found) == [(at, n) for at, length in enumerate(lengths) for n in range(length)]
    assert not ordered or found == run()


def test_parallel_calls_really_overlap():
    meeting = threading.Barrier(3, timeout=20)
    assert len(list(smr.range(9).map(lambda _: meeting.wait(), 3))) == 9
    assert len(list(smr.range(3).interleave(lambda _: [meeting.wait()], 3, 3))) == 3


def test_a_map_on_processes_keeps_the_order_and_the_draws():
    draws = smr.range(40, samples_per_shard=7).random_map(lambda n, rng: (n, rng.random()))
    found = list(draws.map(lambda pair: (pair, os.getpid()), 2, processes=True))
    assert [pair for pair, _ in found] == list(draws) and os.getpid() not in {pid for _, pid in found}


def test_unordered_results_overtake_but_stay_in_their_epoch():
    arrived = threading.Semaphore(0)

    def zero_last(n):
        if n == 0:
            assert all(arrived.acquire(timeout=60) for _ in range(5))
            assert not arrived.acquire(timeout=0.1), "a result of the next epoch came first"
        return n

    def note(n):
        if n:
            arrived.release()
        return n

    dataset = smr.range(6, samples_per_shard=2).repeat(2).map(zero_last, 4, ordered=False)
    epochs = [list(map(note, epoch)) for epoch in dataset.iter_epochs()]
    assert [(sorted(epoch), epoch[-1]) for epoch in epochs] == [(list(range(6)), 0)] * 2


def test_prefetch_runs_ahead_by_its_depth_and_no_further():
    made = []
    numbers = iter(smr.range(100).map(lambda n: made.append(n) or n).prefetch(5))
    for taken in (1, 2):
        next(numbers)
        stops_between(taken + 5, taken + 5, lambda: len(made))


def test_batches_are_collated():
    first, last = smr.from_items([{"x": np.full(2, n), "txt": str(n)} for n in range(5)]).batch(3)
    assert (first["x"].shape, last["txt"]) == ((3, 2), ["3", "4"])


def test_autotune_adds_calls_that_wait_and_stays_within_its_budget(limit):
    def peak(size, least):
        """The most calls at once, by the time that 50 results have followed a peak of `least`."""
        running, most = [], [0]

        def wait(_):
            running.append(None)
            most[0] = max(most[0], len(running))
            time.sleep(0.02)
            running.pop()
            return bytes(size)

        results = iter(smr.range(2000).map(wait, smr.AUTOTUNE))
        assert any(most[0] >= least for _ in results)
        assert sum(1 for _ in itertools.islice(results, 50)) == 50
        return most[0]

    limit("autotune_bytes", 3_500_000)
    assert 2 <= peak(10**6, 2) <= 4 < peak(10, 5)
    assert list(smr.range(200).map(lambda n: time.sleep(0.002) or n, smr.AUTOTUNE)) == list(range(200))


def test_autotune_deepens_a_buffer_for_a_consumer_that_comes_in_bursts():
    def lead_after_a_pause(n):
        time.sleep(0.1)
        return len(made) - n

    made = []
    numbers = smr.range(4000).map(lambda n: time.sleep(0.002) or made.append(n) or n).prefetch(smr.AUTOTUNE)
    assert any(lead_after_a_pause(n) > 8 for n in numbers if n % 20 == 0)


def unlucky(n):
    if n == 7:
        raise KeyError("unlucky")
    return n


def unlucky_numbers(_=None):
    return map(unlucky, range(20))


BACKGROUND = {
    "threads": lambda fn: smr.range(10**6).map(fn, 3),
    "tuned": lambda fn: smr.range(10**6).map(fn, smr.AUTOTUNE).prefetch(smr.AUTOTUNE).repeat(),
    "processes": lambda fn: smr.range(10**6).map(fn, 2, processes=True).prefetch(2),
    "generator": lambda fn: smr.from_generator(lambda: map(fn, itertools.count())).prefetch(3).take(10**6),
    "interleave": lambda fn: smr.range(3).interleave(lambda _: smr.range(10**6).map(fn).prefetch(2), 2, 2),
    "mix": lambda fn: smr.mix([smr.range(10**6).map(fn, 2), smr.range(10**6).prefetch(2)]),
}


@pytest.mark.parametrize("name", BACKGROUND)
def test_an_error_in_the_background_reaches_the_consumer_with_its_traceback(name):
    seen = []
    with pytest.raises(smr.ShardmrError, match="unlucky") as raised:
        seen.extend(BACKGROUND[name](unlucky))
    assert 6 in seen and 'raise KeyError("unlucky")' in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("name", BACKGROUND)
def test_leaving_a_loop_leaves_nothing_behind(name):
    threads, processes = set(threading.enumerate()), children()
    for number, _ in enumerate(BACKGROUND[name](lambda n: time.sleep(0.005) or n)):
        if number == 5:
            assert set(threading.enumerate()) - threads and (name != "processes" or children() - processes)
            break
    assert number == 5 and set(threading.enumerate()) <= threads and children() <= processes


def test_python_exits_cleanly_while_a_loops_threads_are_inside_torch(tmp_path, stock_collector):
    script = """
        import torch
        def busy(n):
            end = time.monotonic() + 0.7 * bool(n)
            while time.monotonic() < end:
                torch.ones(200, 200).sum()
            return n
        still_open = iter(smr.range(100).map(busy).prefetch(8))
        print(next(still_open), next(iter(smr.range(100).map(busy).prefetch(8))))
    """
    assert run_script(tmp_path, script) == ("0 0\n", "")


def test_a_stream_is_written_as_one_shard_and_redone_when_its_input_changes(tmp_path, client):
    dataset = smr.read(make_shards(tmp_path / "in", [4, 4])).skip(1).take(5).prefetch(2).map(upper)
    assert dataset.write(tmp_path / "out", client=client).written == 5
    assert keys(read_tars(tmp_path / "out")) == [f"s{n:05d}" for n in range(1, 6)]
    assert dataset.write(tmp_path / "out", **INLINE).shards_run == 0
    make_shards(tmp_path / "in", [2, 1])
    assert dataset.write(tmp_path / "out", **INLINE).written == 2


def test_ops_that_only_steer_a_loop_leave_a_job_and_a_loader_as_they_are(tmp_path):
    plain = smr.read(make_shards(tmp_path / "in", [4, 4]))
    steered = plain.window(1).map(upper, 4).cache().prefetch(2)
    assert steered.write(tmp_path / "out", **INLINE).shards_run == 2
    assert plain.map(upper).write(tmp_path / "out", **INLINE).shards_reused == 2
    assert [b["txt"] for b in steered.loader(4, workers=0)] == [b["txt"] for b in plain.map(upper).loader(4, workers=0)]


@pytest.mark.parametrize(
    ("attempt", "advice"),
    [
        (lambda d, out: d.repeat().map(upper).write(out), "take"),
        (lambda d, out: smr.mix([d.repeat(), d.repeat()]).count(), "endless"),
        (lambda d, out: d.repeat().cache(out), "endless"),
        (lambda d, out: d.repeat().shuffle_all(), "endless"),
        (lambda d, out: d.repeat().fully_executed(), "endless"),
        (lambda d, out: d.repeat().skip(1).split(2), "Split before"),
        (lambda d, out: d.batch(2).write(out), "unbatch"),
        (lambda d, out: d.repeat(2).loader(2), "epochs"),
        (lambda d, out: d.shuffle(), "shuffle_all"),
        (lambda d, out: d.window(2, 1e9), "either"),
        (lambda d, out: d.map(upper, 0), "num_parallel_calls"),
        (lambda d, out: smr.mix([d], [1, 2]), "weight"),
        (lambda d, out: smr.from_generator(iter([])), "function"),
    ],
)
def test_what_makes_no_sense_is_refused_up_front(tmp_path, attempt, advice):
    with pytest.raises(smr.ShardmrError, match=advice):
        attempt(smr.read(make_shards(tmp_path / "in", [4])), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_rerun_notices_a_changed_shard_that_interleave_reads(tmp_path):
    dataset = smr.from_items([tmp_path / "in/in-000.tar"]).interleave(smr.read)
    for count in (2, 30):
        make_shards(tmp_path / "in", [count])
        assert dataset.write(tmp_path / "out", **INLINE).written == count


def test_large_integers_survive_a_batch():
    for values in ([2**63 + 1, 5], [2**63 + 1, -5], [2**60 + 1, 0.5]):
        assert list(smr.from_items(values).batch(2).unbatch()) == values


def test_leaving_a_loop_ends_its_shell_commands(tmp_path):
    processes = children()
    command = f"grep -q 0 sample.cls || {{ touch {tmp_path}/$$; sleep 100; }}"
    for _ in smr.from_items([{"cls": n} for n in range(4)]).shell(command, 3):
        until(lambda: len(os.listdir(tmp_path)) >= 2)
        break
    assert children() <= processes and all(is_gone(int(pid)) for pid in os.listdir(tmp_path))


def test_a_stock_data_loader_gets_the_same_samples_on_any_number_of_workers():
    from torch.utils.data import DataLoader

    numbers = smr.range(20, samples_per_shard=10)
    assert sorted(DataLoader(numbers.skip(5).to_torch(), batch_size=None, num_workers=2)) == list(range(5, 20))
    mixed = smr.mix([numbers, smr.range(100, 105)], until="all")
    assert set(DataLoader(mixed.to_torch(), batch_size=None, num_workers=2)) == set(mixed)
