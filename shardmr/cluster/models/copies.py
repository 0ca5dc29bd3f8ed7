"""The driver's side of a model stage: it keeps the models' copies running, as workers come and go."""

import functools
import itertools
import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from shardmr.cluster import gpus
from shardmr.cluster.gpus import Place
from shardmr.cluster.models.calls import Route, with_models
from shardmr.cluster.models.host import NEEDED, SPARE, host_model
from shardmr.cluster.session import NotReadyError, Session, WorkerDiedError
from shardmr.cluster.workers import Requirements, check_workers_may_return, silent_workers, worker_resources
from shardmr.common.errors import JobError
from shardmr.common.threads import repeating

_TEND_SECONDS, _COUNT_SECONDS = 0.05, 0.5
_IDLE_SECONDS, _SAY_SECONDS = 5.0, 15.0
_MOST_LOST_LOADING = 3


@dataclass
class _Copy:
    number: int
    name: str
    future: Any


@contextmanager
def serving_models(tasks: Session, requirements: Requirements, check: Callable[[], None]) -> Iterator[None]:
    """Let the session's tasks call the models. The block begins when each model has a GPU."""
    if not requirements.models:
        yield
        return
    tasks.fn = functools.partial(with_models, tasks.fn)
    with closing(Session(tasks.client, host_model, requirements.models, "model")) as hosts:
        copies = _Copies(tasks, hosts, requirements)
        hosts.keep_warm()
        with repeating(copies.tend, _TEND_SECONDS):
            while not copies.are_all_running:
                check()
                tasks.check()
                time.sleep(_TEND_SECONDS / 5)
            yield


class _Copies:
    def __init__(self, tasks: Session, hosts: Session, requirements: Requirements) -> None:
        self._tasks, self._hosts, self._requirements, self._models = tasks, hosts, requirements, requirements.models
        self._copies: dict[Place, _Copy] = {}
        self._states: dict[int, str] = {}
        self._workers: gpus.Workers = {}
        self._silent: set[str] = set()
        self._numbers = itertools.count()
        self._lost_loading: Counter[int] = Counter()
        self._placeholder: Any = None
        self._counted = -_COUNT_SECONDS
        self._placed = self._complete = self._worked = time.monotonic()
        # Two jobs that each hold a GPU which the other needs must not give way at the same moment.
        self._patience = _IDLE_SECONDS * random.uniform(1, 2)
        self._has_said = self.are_all_running = False
        self._warnings: set[str] = set()
        hosts.listen(self._hear)

    def _hear(self, number: int, word: str, warning: str = "") -> None:
        if word != "warning":
            self._states[number] = word
        elif warning not in self._warnings:
            self._warnings.add(warning)
            logging.getLogger("shardmr").warning("%s", warning)

    def tend(self) -> None:
        if self._tasks.failure:
            return
        try:
            has_changed = self._collect_ended()
            if has_changed or not self._copies or time.monotonic() - self._counted > _COUNT_SECONDS:
                before, self._workers = self._workers, worker_resources(self._tasks.client)
                self._counted, self._silent = time.monotonic(), silent_workers(self._tasks.client)
                if has_changed or before != self._workers:
                    self._place()
            self._announce()
            self._watch_waiting()
        except Exception as error:
            self._tasks.failure = error

    def _collect_ended(self) -> bool:
        """A copy ends if it gave way, its worker died, or it could not load, which is raised."""
        ended = [place for place, copy in self._copies.items() if copy.future.done()]
        for place in ended:
            try:
                with suppress(NotReadyError):
                    self._hosts.take(self._copies[place].future, _COUNT_SECONDS)
                self._drop(place, has_died=False)
            except WorkerDiedError:
                self._drop(place, has_died=True)
        return bool(ended)

    def _drop(self, place: Place, has_died: bool) -> None:
        copy = self._copies.pop(place)
        self._hosts.release(copy.future)
        state = self._states.pop(copy.number, None)
        if state == "ready":
            self._lost_loading[place.model] = 0
        elif state and has_died and not any(self._routes(place.model).values()):
            self._lost_loading[place.model] += place.worker not in self._held()
            if self._lost_loading[place.model] == _MOST_LOST_LOADING:
                raise JobError(
                    f"{self._models[place.model].label} could not be set up: workers keep dying while they load it. Look in "
                    "their logs for the cause, often a memory limit."
                )

    def _held(self) -> set[str]:
        return {place.worker for place, copy in self._copies.items() if copy.number in self._states}

    def _place(self) -> None:
        wanted = gpus.place_copies([model.gpus for model in self._models], self._workers, self._copies)
        for place in self._copies.keys() - set(wanted):
            self._drop(place, has_died=place.worker not in self._workers)
        served = {place.model for place, copy in self._copies.items() if copy.number in self._states}
        for place in (place for place in wanted if place not in self._copies):
            model, number = self._models[place.model], next(self._numbers)
            name = f"{self._hosts.id}-{number}"
            (future,) = self._hosts.submit(
                [(model.label, (name, place), number)], workers=[place.worker],
                priority=SPARE if place.model in served else NEEDED,
                resources={"GPU": gpus.exact(model.gpus)} if model.gpus else None,
            )  # fmt: skip
            self._copies[place] = _Copy(number, name, future)
            served.add(place.model)

    def _routes(self, model: int) -> dict[Route, bool]:
        return {
            Route(place.worker, place.gpu, copy.name): state == "ready"
            for place, copy in self._copies.items()
            if place.model == model and place.worker not in self._silent and (state := self._states.get(copy.number))
        }

    def _announce(self) -> None:
        """Tell the shards' tasks where the copies are, and the copies which of them can be spared."""
        now, routes = time.monotonic(), [self._routes(model) for model in range(len(self._models))]
        self._tasks.announce(news={model.id: own for model, own in zip(self._models, routes, strict=True)})
        self._tasks.confine(gpus.without_gpus(self._workers) or sorted(self._held()), self._workers)
        if any(model.across_shards for model in self._models):
            samples = max(model.batch_size * len(own) for model, own in zip(self._models, routes, strict=True))
            self._tasks.more_ahead = 2 * samples
        self._complete = now if all(routes) else self._complete
        self._worked = now if all(routes) and self._tasks.is_busy else self._worked
        is_idle = now - self._worked > self._patience
        spare = [route.name for own in routes for route in sorted(own, key=own.__getitem__)[: None if is_idle else -1]]
        uses_gpu = {copy.name for place, copy in self._copies.items() if self._models[place.model].gpus}
        self._hosts.announce(news=frozenset(spare) & uses_gpu)
        self.are_all_running = all(routes)

    def _watch_waiting(self) -> None:
        now, client = time.monotonic(), self._tasks.client
        if self._copies:
            self._placed, self._placeholder = now, None
        elif now - self._placed > _COUNT_SECONDS:
            wanted = self._requirements.wanted
            check_workers_may_return(client, self._requirements.timeout, now - self._placed, wanted)
            self._placeholder = self._placeholder or self._requirements.placeholder(client)
        if now - self._complete < _SAY_SECONDS:
            self._has_said = False
        elif not self._has_said:
            self._has_said = True
            why = "that other work is using" if self._copies else "to join the cluster"
            self._requirements.say(f"shardmr: waiting for GPUs {why}")
