"""Decides which GPUs of which workers get the copies of a stage's models, and keeps a worker's account of its own."""

import math
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

Workers = Mapping[str, tuple[int, float]]
"""Each worker's threads and GPUs, by its address."""

_MOST_ON_A_GPU = 4  # copies of one model
_used: defaultdict[tuple[str, int], float] = defaultdict(float)
_lock = threading.Lock()


class Place(NamedTuple):
    model: int
    worker: str
    gpu: int
    """The first of its GPUs, counted among its worker's."""
    number: int = 0
    """Tells apart the model's copies there."""


def exact(share: float) -> float:
    """A little less, such that sums have no rounding errors. Dask finds that 0.9 and 0.1 do not fit on one GPU."""
    return math.floor(share * 1024) / 1024


def without_gpus(workers: Workers) -> list[str]:
    return [address for address, (_, gpus) in workers.items() if not gpus]


def place_copies(shares: Sequence[float], workers: Workers, kept: Iterable[Place] = ()) -> list[Place]:
    """As many copies as fit, of models that each need a share of GPUs, or nothing if some model would have none.

    The models take turns. Copies that are `kept` stay, unless they are in the way.
    """
    places = [place for place in kept if place.worker in workers and shares[place.model]]
    was_kept = bool(places)
    # From each worker's last GPU down, since `train` counts up.
    free = {
        (address, gpu): min(gpus - gpu, 1)
        for address, (_, gpus) in workers.items()
        for gpu in reversed(range(math.ceil(gpus)))
    }

    def spanned(place: Place) -> list[tuple[str, int]]:
        return [(place.worker, place.gpu + n) for n in range(math.ceil(shares[place.model]))]

    def take(place: Place) -> None:
        for device in spanned(place):
            free[device] = free.get(device, 0) - min(exact(shares[place.model]), 1)

    def fitting(model: int, taken: set[Place]) -> Iterator[Place]:
        for place in (Place(model, *device, number) for device in list(free) for number in range(_MOST_ON_A_GPU)):
            if place not in taken and all(free.get(own, 0) >= min(exact(shares[model]), 1) for own in spanned(place)):
                yield place

    for place in places:
        take(place)
    copies = Counter(place.model for place in places)
    candidates = {model: fitting(model, set(places)) for model, share in enumerate(shares) if share}
    while candidates:
        model = min(candidates, key=lambda own: (copies[own], -shares[own]))
        if found := next(candidates[model], None):
            take(found)
            places.append(found)
            copies[model] += 1
        elif copies[model]:
            del candidates[model]
        else:
            return place_copies(shares, workers) if was_kept else []
    return places + [
        Place(model, address, 0, number)
        for model, share in enumerate(shares)
        for address in (() if share else without_gpus(workers) or workers)
        for number in range(workers[address][0])
    ]


@contextmanager
def using(worker: str, share: float, first: int, total: float = 0) -> Iterator[dict[str, str]]:
    """On a worker: note the use of some GPUs, and give the environment of a process that sees only them.

    Dask counts a worker's GPUs, but does not say which are free. If those from `first` on are not, it takes the least
    used among its `total`.
    """
    count, each = math.ceil(share), min(exact(share), 1)

    def excess(start: int) -> float:
        return sum(max(_used[worker, gpu] + each - 1, 0) for gpu in range(start, start + count))

    with _lock:
        first = min([first, *range(math.ceil(total) - count, -1, -1)], key=excess)
        gpus = range(first, first + count)
        _used.update({(worker, gpu): _used[worker, gpu] + each for gpu in gpus})
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(first + count)))).split(",")
    try:
        yield {"CUDA_VISIBLE_DEVICES": ",".join(visible[gpu % len(visible)] for gpu in gpus)} if count else {}
    finally:
        with _lock:
            _used.update({(worker, gpu): _used[worker, gpu] - each for gpu in gpus})
