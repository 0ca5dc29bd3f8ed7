import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import children, encoded, is_gone, photo, start_script, stops_between, until, write_tar

import shardmr as smr


@pytest.mark.parametrize("pool", [0, 2])
def test_every_result_arrives_whatever_it_is(pool):
    results = list(smr.imap_unordered(lambda n: None if n % 2 else {"n": n}, range(20), pool=pool))
    assert results.count(None) == 10 and sorted(result["n"] for result in results if result) == list(range(0, 20, 2))


def test_a_slow_item_does_not_hold_back_the_others(tmp_path):
    def wait_if_first(n):
        return n or (until((tmp_path / "go").exists) and 0)

    results = smr.imap_unordered(wait_if_first, range(30), pool=2)
    assert list(itertools.islice(results, 29)) == list(range(1, 30))
    (tmp_path / "go").touch()
    assert list(results) == [0]


@pytest.mark.parametrize(("size", "least", "most"), [(1, 6, 8), (40_000_000, 3, 4)])
def test_a_slow_consumer_bounds_what_is_taken_in_count_and_bytes(size, least, most):
    taken = []
    before = children()
    results = smr.imap_unordered(lambda data: data, (taken.append(n) or bytes(size) for n in itertools.count()), pool=2)
    next(results)
    stops_between(least, most, lambda: len(taken))
    results.close()
    assert children() <= before


def test_an_exception_or_a_dead_child_is_an_error_that_names_the_item():
    with pytest.raises(smr.ShardmrError, match="failed on 0: ZeroDivisionError") as caught:
        list(smr.imap_unordered(lambda n: 1 / n, range(5), pool=2))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(smr.ShardmrError, match=r"failed on 3.*SIGKILL"):
        list(smr.imap_unordered(lambda n: n == 3 and os.kill(os.getpid(), signal.SIGKILL), range(5), pool=2))


def test_busy_children_die_with_their_parent(tmp_path):
    # A call through PyDLL holds the interpreter's lock, so no thread of the child could end it.
    source = """
        import ctypes
        list(smr.imap_unordered(lambda n: open(f"busy{n}", "w") and ctypes.PyDLL(None).sleep(999), [0, 1], 2))
    """
    parent = start_script(tmp_path, source)
    until(lambda: len(list(tmp_path.glob("busy*"))) == 2)
    pids = [child.pid for child in psutil.Process(parent.pid).children()]
    parent.kill()
    parent.communicate()
    assert len(pids) == 2 and until(lambda: all(map(is_gone, pids)))


def test_the_hand_written_recipe_runs_on_plain_dask_workers(tmp_path, client):
    def process_sample(sample):
        return {"__key__": sample["__key__"], "png": sample["jpg"].resize((16, 16)), "cls": sample["cls"]}

    def process_shard(input, output):
        with smr.TarWriter(output) as writer:
            for sample in smr.imap_unordered(process_sample, smr.WebDataset(input, decoder="pil")):
                writer.write(sample)
        return output, "torch" in __import__("sys").modules

    samples = [{"__key__": f"k{n}", "jpg": encoded(photo(seed=n)), "cls": b"%d" % n} for n in range(12)]
    pairs = [(str(write_tar(tmp_path / f"{n}.tar", samples[n::3])), f"{tmp_path}/out/{n}.tar") for n in range(3)]
    client.restart()
    with client.as_current():
        results = smr.distributed_map_unordered(process_shard, pairs)
    assert sorted(results) == [(output, False) for _, output in pairs]
    images, labels = zip(*smr.read(tmp_path / "out").decode().to_tuple("png cls"), strict=True)
    assert np.shape(images) == (12, 16, 16, 3) and sorted(labels) == list(range(12))


def test_distributed_results_come_in_completion_order_and_errors_name_the_pair(tmp_path, client):
    def held_if_first(number, folder):
        (folder / f"began{number}").touch()
        until((folder / ("began0" if number else "go")).exists)
        return number

    with ThreadPoolExecutor() as thread:
        pairs = [(n, tmp_path) for n in range(2)]
        results = thread.submit(smr.distributed_map_unordered, held_if_first, pairs, client=client)
        until(lambda: len(list(tmp_path.glob("began*"))) == 2)
        # The scheduler forgets a task once its result has been taken.
        until(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)) == 1)
        (tmp_path / "go").touch()
    assert results.result() == [1, 0]
    with pytest.raises(smr.ShardmrError, match=r"failed on \(1, 0\)") as caught:
        smr.distributed_map_unordered(lambda a, b: a / b, [(1, 1), (1, 0)])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
