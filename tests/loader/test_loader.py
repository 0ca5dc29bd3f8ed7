import gc
import gzip
import json
import os
import random
import shutil
import sys
import threading
import time
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    INLINE,
    children,
    encoded,
    make_shards,
    members_of,
    outlast,
    photo,
    run_script,
    stops_between,
    tar_bytes,
    until,
    write_tar,
)

import shardmr as smr

HERE = {"workers": 0, "format": "numpy"}


def numbers(source, **options):
    return smr.read(source, **options).decode().to_tuple("cls")


def epoch(loader):
    return [batch[0].tolist() for batch in loader]


def ranks_of(dataset, world, global_batch, **options):
    return [
        dataset.loader(global_batch // world, rank=rank, world_size=world, **HERE, **options) for rank in range(world)
    ]


def steps_of(loaders, count=None):
    """The global batches that some ranks take together."""
    taken = [[batch[0].tolist() for batch in islice(loader, count)] for loader in loaders]
    return [
        [n for rank in taken for n in (rank[step] if step < len(rank) else [])] for step in range(max(map(len, taken)))
    ]


layouts = st.lists(st.integers(0, 40), min_size=1, max_size=7)


@given(layouts, st.sampled_from([(1, 5), (2, 4), (3, 6), (4, 12)]), st.booleans(), st.booleans(), st.integers(0, 9))
def test_an_epoch_is_exact_and_the_same_on_any_number_of_ranks(tmp_path_factory, counts, shape, shuffle, ours, seed):
    world, size = shape
    folder = make_shards(tmp_path_factory.mktemp("in"), counts)
    if ours:
        smr.read(folder).write(folder := tmp_path_factory.mktemp("out"), **INLINE)
    total = sum(counts)
    loaders, (alone,) = (ranks_of(numbers(folder), n, size, shuffle=shuffle, seed=seed) for n in (world, 1))
    if total < size:
        with pytest.raises(smr.ShardmrError, match=r"fill no batch|no samples"):
            list(alone)
        return
    for _ in range(2):
        steps = steps_of(loaders)
        assert steps == epoch(alone) and {len(loader) for loader in loaders} == {len(steps)} == {total // size}
        assert len(set(chain(*steps))) == len(steps) * size
    assert shuffle or list(chain(*steps)) == list(range(len(steps) * size))


@given(layouts.filter(sum), st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_evaluation_sees_every_sample_once_and_ranks_stay_in_step(tmp_path_factory, counts, world, batch, shuffle):
    dataset = numbers(make_shards(tmp_path_factory.mktemp("in"), counts))
    loaders = ranks_of(dataset, world, world * batch, shuffle=shuffle, drop_last=False)
    taken = [epoch(loader) for loader in loaders]
    assert sorted(chain(*chain(*taken))) == list(range(sum(counts)))
    assert [len(batches) for batches in taken] == [len(loader) for loader in loaders]
    assert all(0 < len(part) <= batch for part in chain(*taken))
    assert len(set(map(len, taken))) == 1 or batch == 1 or sum(counts) < world


def test_each_epoch_and_seed_has_its_own_order_and_remainder(tmp_path):
    dataset = numbers(make_shards(tmp_path, [30, 7, 16]))
    loader = dataset.loader(10, **HERE)
    epochs = [epoch(loader) for _ in range(6)]
    assert len({str(steps) for steps in epochs}) == 6 and set(chain(*chain(*epochs))) == set(range(53))
    assert epoch(dataset.loader(10, seed=1, **HERE)) != epochs[0]
    loader.set_epoch(3)
    assert epoch(loader) == epochs[3]


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1), (4, 2)])
def test_a_state_restores_at_every_position_across_an_epoch_boundary_on_other_ranks(tmp_path, before, after, drop_last):
    smr.read(make_shards(tmp_path / "in", [9, 0, 14, 3, 11, 5, 8])).write(tmp_path / "out", **INLINE)
    dataset = numbers(tmp_path / "out")
    (reference,) = ranks_of(dataset, 1, 8, drop_last=drop_last)
    expected = [epoch(reference) for _ in range(3)]
    for number in range(2):
        for step in range(len(expected[0]) + 1):
            first = ranks_of(dataset, before, 8, drop_last=drop_last)
            for _ in range(number):
                steps_of(first)
            head = steps_of(first, step)
            (text,) = {json.dumps(loader.state_dict()) for loader in first}
            second = ranks_of(dataset, after, 8, drop_last=drop_last, seed=99)
            for loader in second:
                loader.load_state_dict(json.loads(text))
                loader.set_epoch(number)
            whole = head + steps_of(second)
            assert len(text) < 1000 and sorted(chain(*whole)) == sorted(chain(*expected[number]))
            assert whole == expected[number] if drop_last else whole[:-2] == expected[number][:-2]
            assert steps_of(second, 2) == expected[number + 1][:2]


def test_resuming_replays_nothing(tmp_path, web):
    smr.read(make_shards(tmp_path / "in", [1000] * 4)).write(tmp_path / "out", **INLINE)
    calls = []
    dataset = numbers(f"{web.url}/out/in-{{000..003}}.tar").map(lambda sample: calls.append(1) or sample)
    loader = dataset.loader(4, **HERE)
    loader.load_state_dict({**loader.state_dict(), "step": 990})
    assert len(epoch(loader)) == 10 and len(calls) == 40 and web.sent < 4000 * 2048 / 10


def test_a_state_for_other_data_or_another_batch_size_is_refused(tmp_path):
    loader = numbers(make_shards(tmp_path / "a", [8, 8])).loader(4, **HERE)
    at_start = loader.state_dict()
    next(iter(loader))
    state = loader.state_dict()
    shutil.copytree(tmp_path / "a", tmp_path / "copy", copy_function=shutil.copyfile)
    numbers(tmp_path / "copy").loader(4, **HERE).load_state_dict(state)
    numbers(tmp_path / "a").loader(6, **HERE).load_state_dict(at_start)
    other = make_shards(tmp_path / "other", [8, 8])
    (other / "in-001.tar").write_bytes((other / "in-001.tar").read_bytes().replace(b"caption", b"CAPTION"))
    cases = [
        (numbers(other).loader(4, **HERE), state, "other data"),
        (numbers(tmp_path / "a").loader(4, rank=0, world_size=2, **HERE), state, "batch_size=2"),
        (numbers(tmp_path / "a").loader(4, shuffle=False, **HERE), state, "shuffle=True"),
        (loader, {"step": 3}, "not a loader's state"),
        (loader, {**state, "format": 99}, "Upgrade"),
    ]
    for target, saved, words in cases:
        with pytest.raises(smr.ShardmrError, match=words):
            target.load_state_dict(saved)


def test_after_a_break_the_next_loop_continues_on_the_same_workers(tmp_path):
    dataset = numbers(make_shards(tmp_path, [50, 50]))
    processes, threads = children(), set(threading.enumerate())
    loader = dataset.loader(5, workers=2, format="numpy")
    head = [batch[0].tolist() for batch in islice(loader, 3)]
    workers = children() - processes
    until(lambda: {thread.name for thread in set(threading.enumerate()) - threads} <= {"shardmr-starter"})
    assert (loader.epoch, loader.step) == (0, 3)
    assert head + epoch(loader) == epoch(dataset.loader(5, **HERE))
    assert children() - processes == workers and len(workers) == 2
    del loader
    if sys.version_info < (3, 11):  # its ExitStack leaves a cycle
        gc.collect()
    assert children() <= processes


def test_augmentation_repeats_anywhere_and_leaves_the_callers_generators_alone(tmp_path, client):
    import torch

    def like_torchvision(sample):
        return {**sample, "npy": np.array([random.random(), np.random.rand(), torch.rand(1).item()])}

    write_tar(tmp_path / "a.tar", [{"__key__": str(n), "jpg": encoded(photo(40, 40))} for n in range(8)])
    dataset = smr.read(tmp_path).map(smr.image.RandomResizedCrop(8)).map(like_torchvision)
    dataset = dataset.random_map(lambda sample, rng: {**sample, "cls": rng.random()}).to_tuple("__key__ jpg npy cls")

    def draws(*loaders):
        rows = (row for loader in loaders for batch in loader for row in zip(*batch, strict=True))
        return {row[0]: [np.asarray(value).tolist() for value in row[1:]] for row in rows}

    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    loader = dataset.loader(4, **HERE)
    first, second = draws(loader), draws(loader)
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert len({value for row in [*first.values(), *second.values()] for value in [*row[1], row[2]]}) == 64
    assert draws(*ranks_of(dataset, 2, 4)) == first
    assert draws(dataset.loader(4, workers=2, format="numpy")) == first
    assert draws(dataset.loader(4, workers=client, format="numpy")) == first


def test_batches_keep_the_samples_structure(tmp_path):
    import torch

    sample = {"png": photo(6, 8), "depth.png": np.ones((6, 8), np.uint16), "npy": np.zeros((5, 4, 3), "f4"), "cls": 1}
    sample |= {"txt": "a", "bin": b"b", "json": {"score": 0.5, "tags": ["x"]}}
    dataset = smr.from_items([sample] * 2).write(tmp_path, **INLINE).dataset.decode("raw")
    (batch,) = dataset.loader(2)
    assert batch["png"].shape == (2, 3, 6, 8) and batch["png"].is_contiguous(memory_format=torch.channels_last)
    assert (batch["depth.png"].shape, batch["depth.png"].dtype) == ((2, 1, 6, 8), torch.uint16)
    assert (batch["npy"].shape, batch["cls"].dtype, batch["json"]["score"].tolist()) == (
        (2, 5, 4, 3),
        torch.int64,
        [0.5] * 2,
    )
    assert (batch["txt"], batch["bin"], batch["json"]["tags"]) == (["a"] * 2, [b"b"] * 2, [["x"]] * 2)
    for decoder in ("rgb", "pil", "torchrgb8"):
        ((images, arrays),) = smr.read(tmp_path).decode(decoder).to_tuple("png npy").loader(2, **HERE)
        assert (images.shape, arrays.shape) == ((2, 6, 8, 3), (2, 5, 4, 3))


def test_numpy_batches_do_not_import_torch(tmp_path):
    write_tar(tmp_path / "a.tar", [{"__key__": "a", "jpg": encoded(photo())}])
    source = "print([batch['jpg'].shape for batch in smr.read('a.tar').decode().loader(1, format='numpy')], 'torch' in sys.modules)"
    assert run_script(tmp_path, source)[0] == "[(1, 120, 160, 3)] False\n"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda d: d.loader(2, rank=2, world_size=2), "from 0 to 1"),
        (lambda d: d.loader(0), "batch_size"),
        (lambda d: d.loader(2, device="cuda:99"), "CUDA GPUs"),
        (lambda d: list(d.map_batches(lambda b: b[:1], 2, format="list").loader(2, **HERE)), "changes the number"),
        (lambda d: list(d.map(lambda s: {"npy": np.zeros(int(s["cls"]))}).loader(2, **HERE)), "shapes.*one size"),
        (
            lambda d: list(d.map(lambda s: 1 / int(s["cls"])).loader(2, workers=1)),
            r'"s00000" of .*in-000.*ZeroDivision',
        ),
        (lambda d: list(d.map(lambda s: os._exit(1)).loader(2, workers=1)), r"died twice.*in-000"),
    ],
)
def test_what_cannot_work_is_a_clear_error(tmp_path, make, words):
    with pytest.raises(smr.ShardmrError, match=words):
        make(smr.read(make_shards(tmp_path, [4])))


def test_rank_and_world_size_come_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert epoch(numbers(make_shards(tmp_path, [8])).loader(2, shuffle=False, **HERE)) == [[2, 3], [6, 7]]


def test_compressed_unsorted_and_remote_shards_need_no_conversion(tmp_path, web):
    make_shards(tmp_path, [20, 20, 20])
    (tmp_path / "in-000.tar").write_bytes(gzip.compress((tmp_path / "in-000.tar").read_bytes()))
    members = members_of([{"__key__": f"s{n}", "cls": b"%d" % n, "txt": b""} for n in range(20, 40)])
    (tmp_path / "in-001.tar").write_bytes(tar_bytes(members[::2] + members[1::2]))
    local = steps_of(ranks_of(numbers(tmp_path), 2, 6))
    assert sorted(chain(*local)) == list(range(60))
    for web.ranges in (True, False):
        assert steps_of(ranks_of(numbers(f"{web.url}/in-{{000..002}}.tar"), 2, 6)) == local


@pytest.mark.parametrize("ours", [True, False])
def test_an_epoch_fetches_the_data_once_in_large_ranges(tmp_path, web, ours):
    folder = make_shards(tmp_path / "in", [700, 300, 500, 900], 3000)
    if ours:
        smr.read(folder).write(folder := tmp_path / "out", **INLINE)
    dataset = numbers(f"{web.url}/{folder.name}/in-{{000..003}}.tar")
    stored = sum(path.stat().st_size for path in folder.glob("*.tar"))
    assert dataset.count() == 2400 and web.sent < (0.05 if ours else 1.05) * stored  # an index is made once
    web.sent, web.requests = 0, []
    assert len(steps_of(ranks_of(dataset, 4, 32))) == 75
    assert web.sent < 1.05 * stored and len(web.requests) < 600 * (1 + ours)  # a job's first epoch has two windows


def test_class_sorted_shards_mix_nearly_as_well_as_a_full_shuffle(tmp_path):
    loader = numbers(make_shards(tmp_path, [500] * 20)).loader(64, **HERE)
    assert np.mean([len({n // 100 for n in batch}) for batch in epoch(loader)]) > 42  # a full shuffle gives 47.5


def test_a_stalled_consumer_holds_a_bounded_number_of_bytes(tmp_path, web):
    smr.read(make_shards(tmp_path / "in", [30] * 4, 1_000_000)).write(tmp_path / "out", **INLINE)
    batches = iter(numbers(f"{web.url}/out/in-{{000..003}}.tar").loader(2, workers=1, format="numpy"))
    next(batches)
    stops_between(30_000_000, 90_000_000, lambda: web.sent)


def test_the_loader_reports_how_long_training_waited(tmp_path):
    def stall_near_the_end(value):
        if next(counter) == 8:
            outlast(started, 2)
        return value

    dataset = smr.read(make_shards(tmp_path, [10]))
    starved, fed = dataset.map(stall_near_the_end).loader(1, **HERE), dataset.loader(1, **HERE)
    for steps in (starved, map(stall_near_the_end, fed)):
        counter, started = iter(range(10)), time.monotonic()
        assert sum(1 for _ in steps) == 10
    assert 0 < fed.wait_share < 0.5 < starved.wait_share <= 1


def test_items_and_loose_files_load_without_being_written(tmp_path):
    for number in range(6):
        (tmp_path / f"{number}.cls").write_text(str(number))
    for dataset in (smr.from_files(tmp_path, samples_per_shard=4), smr.from_torch(list(range(6)))):
        assert sorted(chain(*epoch(dataset.decode().to_tuple("cls").loader(2, format="numpy")))) == list(range(6))


def test_a_cluster_builds_the_same_batches_a_bounded_number_ahead_and_survives_a_lost_worker(tmp_path, client):
    def logged(sample):
        with open(tmp_path / "log", "a") as log:
            log.write("x")
        return sample

    dataset = numbers(make_shards(tmp_path / "in", [1001] * 4))
    batches = iter(dataset.map(logged).loader(8, workers=client, format="numpy", drop_last=False))
    head = [next(batches)[0].tolist()]
    stops_between(500, 1999, lambda: (tmp_path / "log").stat().st_size)
    os.kill(next(iter(client.run(os.getpid).values())), 9)
    assert head + epoch(batches) == epoch(dataset.loader(8, drop_last=False, **HERE))


def test_a_shard_that_is_replaced_under_a_loader_is_an_error_unless_it_is_the_same(tmp_path):
    source = smr.read(make_shards(tmp_path / "in", [20]))
    batches = iter(numbers(source.write(tmp_path / "out", **INLINE).reasons).loader(2, **HERE))
    next(batches)
    source.write(tmp_path / "out", existing="overwrite", **INLINE)
    next(batches)
    source.map(lambda s: {**s, "cls": 0}).write(tmp_path / "out", existing="overwrite", **INLINE)
    with pytest.raises(smr.ShardmrError, match=r"in-000\.tar.*changed"):
        next(batches)


def test_a_trainer_that_takes_exactly_len_batches_moves_on_through_the_sampler(tmp_path):
    dataset = numbers(make_shards(tmp_path, [12]))
    loader, reference = dataset.loader(4, **HERE), dataset.loader(4, **HERE)
    for number in range(3):
        batches = iter(loader)
        loader.sampler.set_epoch(number)
        assert epoch(next(batches) for _ in range(len(loader))) == epoch(reference)
