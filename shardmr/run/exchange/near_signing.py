"""The first stage of finding near duplicates: each part's signatures go to a file in scratch."""

import pickle
from array import array
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardmr.cluster.runners import TaskCall
from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import MissingError, SampleError
from shardmr.formats.codecs.arrays import Array
from shardmr.ops.base import Op
from shardmr.ops.fingerprint import digest
from shardmr.ops.near.op import METHOD, DistinctNear, Sign
from shardmr.ops.near.signatures import PLANE_BYTES, VECTOR
from shardmr.processes.pickling import Pickled
from shardmr.run.tasks.failed_samples import NotedFailures
from shardmr.run.tasks.part_runner import PartRunner, with_retries
from shardmr.run.tasks.stage_config import StageConfig
from shardmr.run.tasks.stage_runner import StageRunner
from shardmr.sources.base import Part
from shardmr.sources.evidence import needs_evidence
from shardmr.storage.commits import short_hash
from shardmr.storage.location import Location


class Signed(NamedTuple):
    """One part's signatures, as a file in scratch holds them."""

    keys: list[str]
    positions: Array
    """Of their samples in the part, since a filter or a failure leaves gaps."""
    signatures: Array
    form: tuple[str, int] | None
    """Their kind and width."""
    failures: dict[int, tuple[str, str]]
    """The error and its cause, by position."""
    read: int
    merits: Sequence[float] = ()

    @classmethod
    def load(cls, file: Location) -> "Signed":
        return pickle.loads(file.read())


class Summary(NamedTuple):
    signed: int
    read: int
    failed: int
    form: tuple[str, int] | None
    example: str


def file_for(stages: StageRunner, part: Part, ops: Sequence[Op]) -> Location:
    origin = part.origin(stages.scratch.folder)
    is_known = origin.version and not needs_evidence(part)
    name = short_hash(origin, part.draw_name, origin.version if is_known else stages.scratch.nonce, digest(ops), METHOD)
    return stages.scratch.folder / f"{name}.signatures"


def sign(
    stages: StageRunner,
    order: DistinctNear,
    parts: Sequence[Part],
    ops: Sequence[Op],
    files: list[Location],
    may_fail: bool,
) -> list[Summary]:
    options = replace(stages.options, ordered=True, **{} if may_fail else {"max_failures": 0, "max_failure_rate": None})  # type: ignore[arg-type]
    config = StageConfig.of(ops, Sign(order.key, order.keep), options, len(parts), traces=True)
    calls = (
        TaskCall(part.name, (Pickled(part), file, options.failure_cap, options.retry_failed))
        for part, file in zip(parts, files, strict=True)
    )
    title = f"{order}{', the other side' * (not may_fail)}"
    weights, names = [part.weight for part in parts], [part.name for part in parts]
    results = dict(stages.run(_sign_part, config, calls, weights, title, lambda own: own.read, names))
    return [results[number] for number in range(len(parts))]


def _sign_part(
    config: StageConfig, argument: tuple[Pickled[Part], Location, float, bool], context: TaskContext
) -> Summary:
    part, (file, allowance, retries) = argument[0].open(), argument[1:]

    def attempt(in_one_pass: bool) -> Signed:
        failures: Any = NotedFailures()
        runner = PartRunner(config, part, context, allowance, failures if allowance else None)
        keys, merits, data, forms = [], array("d"), bytearray(), dict[tuple[str, int], str]()
        with closing(runner.values(in_one_pass)) as values:
            for key, merit, kind, signature in values:
                keys.append(key)
                merits.append(merit)
                data += signature
                if (kind, len(signature)) not in forms:
                    alike(config.title, forms := {**forms, (kind, len(signature)): f'"{key}" of {part.label}'})
        assert runner.trace
        rows = np.frombuffer(data, np.uint8).reshape(len(keys), len(data) // (len(keys) or 1))
        errors = {own.position: (str(own), own.caught.cause) for own in failures if own.op != "reading"}
        made = Signed(
            keys, np.array(runner.trace.origins), rows, next(iter(forms), None), errors, runner.ledger().read, merits
        )
        file.write(pickle.dumps(made, 5))
        return made

    try:
        made = Signed.load(file)
    except MissingError:
        made = None
    if made is None or len(made.failures) > (0 if retries else allowance):
        made = with_retries([part], attempt)
    return Summary(
        len(made.keys), made.read, len(made.failures), made.form, f'"{"".join(made.keys[:1])}" of {part.label}'
    )


def alike(what: object, examples: dict[tuple[str, int], str]) -> dict[tuple[str, int], str]:
    if len(examples) > 1:
        words = (
            f"{kind}{f' of {width - PLANE_BYTES:,} numbers' * (kind == VECTOR)} for sample {example}"
            for (kind, width), example in examples.items()
        )
        raise SampleError(f"{what} cannot compare {' with '.join(words)}. Give a function that makes them alike.")
    return examples
