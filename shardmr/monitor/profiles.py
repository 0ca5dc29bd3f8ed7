"""`shardmr.profile`: gather spans, and say where the time went."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from shardmr.common import spans
from shardmr.common.errors import UsageError
from shardmr.common.spans import Span, Where
from shardmr.storage.location import Location, PathLike

SUFFIXES = (".svg", ".png", ".json", ".txt")
_CONTENT_SHARE = 0.1  # training that waits less than this is its own limit
_FOR_OPS = {
    "loop": "Give its map num_parallel_calls=AUTOTUNE, with processes=True if it is Python that computes; or cache() it.",
    "window": "Raise blocks_per_window or bytes_per_window, so that more shards run at once, or add workers.",
    "job": "Add workers. If it waits more than it computes, raise pool= (-p).",
    "loader": "Raise workers=, or pass workers=client to use a cluster; or do this op once, with write.",
}
_FOR_READING = {
    "loop": "Read several inputs at once with interleave(..., num_parallel_calls=AUTOTUNE), and add prefetch or cache().",
    "window": _FOR_OPS["window"],
    "job": "Add workers, so that more shards are read at once, or keep local copies with cache_dir= (--cache-dir).",
    "loader": "Use plain tars, and keep local copies with cache_dir=.",
}
_ADVICE = {
    "train": "The input keeps up, so no setting of it will help.",
    "write": "Add workers, so that more shards are written at once, or write to a faster store.",
    "encode": "Add workers, or choose a quicker format: JPEG encodes many times faster than PNG.",
    "collate": "Raise workers=, or move what it does to each sample into a map, and do that once, with write.",
    "cache": "Add prefetch(AUTOTUNE) after it, or cache batches in place of samples.",
}


class _Lane(NamedTuple):
    step: str
    items: int
    busy: float
    covered: float
    """The time for which at least one call was under way."""
    runner: str


class Profile:
    """What `shardmr.profile` recorded. Printing it gives a table that names the bottleneck."""

    def __init__(self) -> None:
        self._spans: list[Span] = []

    def __repr__(self) -> str:
        return self.table()

    @property
    def spans(self) -> list[Span]:
        """Each has `step`, `start`, `end`, `busy`, `items`, `shard`, `epoch`, `process` and `thread`."""
        return sorted(self._spans, key=lambda span: span.start)

    @property
    def bottleneck(self) -> str | None:
        """The step that limits the whole. None if nothing has run."""
        lane = self._slowest(self._lanes())
        return lane.step if lane else None

    def span(self, step: str, *, shard: str = "", epoch: int = 0) -> AbstractContextManager[None]:
        """Time a `with` block of your own, as one more lane."""
        return spans.timing(step, Where(shard, epoch))

    def table(self) -> str:
        """A row a step, and the bottleneck with the setting to change."""
        lanes = self._lanes()
        slowest = self._slowest(lanes)
        if slowest is None:
            return "Nothing ran within the profile. Iterate, write or load a dataset inside its `with` block."
        total = max(span.end for span in self._spans) - min(span.start for span in self._spans) + 1e-9
        width = max(len(lane.step) for lane in lanes.values())
        lines = [f"{'step':<{width}}  {'items':>10}  {'busy s':>8}  {'ms each':>8}  {'at once':>7}  of {total:.2f} s"]
        lines += [
            f"{step:<{width}}  {items:>10,}  {busy:>8.2f}  {1000 * busy / max(items, 1):>8.3f}  "
            f"{busy / (covered or 1):>7.1f}  {covered / total:>4.0%}"
            for step, items, busy, covered, _ in lanes.values()
        ]
        by_runner = _FOR_READING if slowest.step in ("open", "read") else _FOR_OPS
        advice = _ADVICE.get(slowest.step) or by_runner[slowest.runner]
        if slowest.step == "train" and _waits_much(lanes):
            cure = "raise workers=" if slowest.runner == "loader" else "end the dataset with prefetch(AUTOTUNE)"
            advice = f"It also waits for its input: {cure}, so that both work at once."
        return "\n".join([*lines, f"Bottleneck: {slowest.step}. {advice}"])

    def save(self, path: PathLike, *, annotate: bool = False, title: str = "") -> None:
        """Write a timeline (`.svg` or `.png`), a Chrome trace (`.json`) or the table (`.txt`).

        `annotate` labels the spans that have room with their epoch and shard.
        """
        from shardmr.monitor import timeline

        suffix = check_name(path)
        if suffix == ".json":
            data = json.dumps({"traceEvents": list(self._events()), "displayTimeUnit": "ms"}).encode()
        elif suffix == ".txt":
            data = f"{self.table()}\n".encode()
        else:
            drawing = timeline.draw(
                self._spans, list(self._lanes()), title or f"Bottleneck: {self.bottleneck}", annotate
            )
            data = drawing.svg().encode() if suffix == ".svg" else drawing.png()
        Location.of(path).write(data)

    def _repr_svg_(self) -> str:
        from shardmr.monitor import timeline

        return timeline.draw(self._spans, list(self._lanes()), self.table().splitlines()[-1], False).svg()

    def _lanes(self) -> dict[str, _Lane]:
        """In the order that samples pass them."""
        steps: defaultdict[str, list[Span]] = defaultdict(list)
        for span in self.spans:
            steps[span.step].append(span)
        places = {"open": -3, "read": -2, "collate": 1, "encode": 1, "write": 2, "wait": 3, "train": 4}
        lanes = {}
        for step, own in sorted(steps.items(), key=lambda entry: places.get(entry[0], 0)):
            covered = reached = 0.0
            for span in own:
                covered += max(span.end - max(span.start, reached), 0) * span.busy / (span.end - span.start + 1e-12)
                reached = max(reached, span.end)
            lanes[step] = _Lane(step, sum(s.items for s in own), sum(s.busy for s in own), covered, own[0].runner)
        return lanes

    def _slowest(self, lanes: dict[str, _Lane]) -> _Lane | None:
        if "train" in lanes and not _waits_much(lanes):
            return lanes["train"]
        return max(
            (lane for lane in lanes.values() if lane.step != "wait"), key=lambda lane: lane.covered, default=None
        )

    def _events(self) -> Iterator[dict[str, Any]]:
        processes = {name: number for number, name in enumerate(dict.fromkeys(span.process for span in self._spans), 1)}
        origin = min((span.start for span in self._spans), default=0)
        for name, number in processes.items():
            yield {"ph": "M", "name": "process_name", "pid": number, "tid": 0, "ts": 0, "args": {"name": name}}
        for span in self.spans:
            yield {
                "ph": "X", "name": span.step, "cat": span.runner, "pid": processes[span.process], "tid": span.thread,
                "ts": round(1e6 * (span.start - origin), 1), "dur": round(1e6 * (span.end - span.start), 1),
                "args": {"shard": span.shard, "epoch": span.epoch, "items": span.items},
            }  # fmt: skip


def _waits_much(lanes: dict[str, _Lane]) -> bool:
    return "wait" in lanes and lanes["wait"].busy > _CONTENT_SHARE * (lanes["wait"].busy + lanes["train"].busy)


def check_name(path: PathLike) -> str:
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"A profile cannot be saved as {os.fspath(path)}. End the name in {', '.join(SUFFIXES)}.")
    return suffix


@contextmanager
def profile() -> Iterator[Profile]:
    """Record what loops, loaders and jobs do within the block, on every thread, child process and Dask worker.

    with shardmr.profile() as p:
        dataset.write("out/")
    print(p)
    p.save("timeline.svg")
    """
    found = Profile()
    spans.open_profiles.append(found._spans)
    try:
        yield found
    finally:
        spans.open_profiles[:] = [kept for kept in spans.open_profiles if kept is not found._spans]
