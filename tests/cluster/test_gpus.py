"""Where the copies of models go."""

import math
import random
from collections import Counter

import pytest

from shardmr.cluster.gpus import place_copies, using
from shardmr.ops.per_sample import whole_gpus


def load_of(places, shares):
    used = Counter()
    for place in places:
        for gpu in range(place.gpu, place.gpu + math.ceil(shares[place.model])):
            used[place.worker, gpu] += min(shares[place.model], 1)
    return used


@pytest.mark.parametrize("seed", range(60))
def test_every_model_has_a_copy_and_no_gpu_is_overbooked_or_left_idle(seed):
    rng = random.Random(seed)
    shares = rng.choices([0.1, 0.25, 0.3, 0.5, 0.7, 0.9, 1, 2], k=rng.randint(1, 4))
    assert place_copies(shares, {"one": (1, whole_gpus(shares))})
    assert not place_copies(shares, {"one": (1, math.ceil(sum(shares) - 1e-9) - 1)})
    workers, places = {}, []
    for step in range(12):
        if workers and rng.random() < 0.4:
            del workers[rng.choice(list(workers))]
        else:
            workers[f"worker{step}"] = (1, rng.choice([0, 1, 2, 4]))
        places = place_copies(shares, workers, places)
        assert bool(places) >= bool(place_copies(shares, workers))
        if places:
            used = load_of(places, shares)
            assert {place.model for place in places} == set(range(len(shares))) and len(set(places)) == len(places)
            assert all(share < 1.001 and gpu < workers[worker][1] for (worker, gpu), share in used.items())
            assert min(shares) > 1 or len(used) == sum(gpus for _, gpus in workers.values())
            assert set(places) <= set(place_copies(shares, {**workers, "new": (1, 2)}, places))


def test_a_copy_sees_a_gpu_that_is_free_among_those_that_its_worker_sees(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7,2")
    with using("worker", 1, 0) as rank, using("worker", 0.5, 0, 3) as first, using("worker", 1, 2, 3) as second:
        assert [own["CUDA_VISIBLE_DEVICES"] for own in (rank, first, second)] == ["5", "2", "7"]
    with using("worker", 2, 1, 3) as both:
        assert both == {"CUDA_VISIBLE_DEVICES": "7,2"}
