"""Plan a job whose input is an exchange, without running the exchange if its result is already there."""

from dataclasses import replace

from shardmr.run.exchange.coordinator import Exchange, Node
from shardmr.run.exchange.leaf_evidence import LeafEvidence
from shardmr.run.exchange.spills import Bucket
from shardmr.run.jobs.earlier_downloads import EarlierDownloads
from shardmr.run.jobs.first_half import FirstHalf
from shardmr.run.jobs.outputs import Target
from shardmr.run.jobs.plan import JobPlan, input_parts, make_plan, warn_of_no_evidence
from shardmr.run.tasks.options import Options
from shardmr.run.tasks.scratch import Scratch
from shardmr.run.tasks.stage_runner import StageRunner
from shardmr.sources.base import Part
from shardmr.sources.exchanged import Exchanged
from shardmr.storage.commits import OURS, Code, Ledger, short_hash
from shardmr.storage.job_files import Folder


def plan_exchange(
    source: Exchanged,
    target: Target,
    code: Code,
    options: Options,
    first_half: FirstHalf,
    gpus: int,
    downloads: EarlierDownloads,
) -> tuple[JobPlan, Scratch]:
    """The plan, and the spills that it needs. `gpus` is what the job needs after the exchange."""
    home = target.first_folder()
    node = Node.of(source, lambda leaf: list(input_parts(leaf, target)), options.version, home)
    code = (*node.code, *code)
    scratch = Scratch(options, short_hash(str(target)), home / OURS)

    # Until the exchange has run, the number of shards is that of an earlier run, or a guess.
    names, upstream = _earlier(target)
    if options.retry_failed and upstream.failed and options.existing != "overwrite":
        redo = replace(options, existing="overwrite")  # the samples that now pass would go anywhere
    else:
        redo = options
    guesses: list[Part] = [
        Bucket(source.order, n, [], node.version) for n in range(len(names or target.names or node.inputs[0].leaves))
    ]
    for guess, name in zip(guesses, names, strict=False):
        guess.name = name
    evidence = LeafEvidence(node.leaves, options)
    plan = make_plan(guesses, target, code, redo, downloads, evidence.may_be_current)
    if evidence.is_checked and (old := sum(not commit.evidence for _, commit in plan.pairs.made())):
        warn_of_no_evidence(home, old)
    target.check_apart(node.leaves, (pair.output for pair in plan.pairs))
    plan.upstream = upstream
    if options.dry_run or not plan.to_run():
        return plan, scratch

    if options.existing == "overwrite":
        scratch.clear()
    first_half.start()
    stages = StageRunner(first_half.work, options, scratch, gpus=max(node.gpus, gpus))
    ready = Exchange(stages, home, evidence).prepare(node)
    # A commit without any is from a release that may have cut the parts at other places.
    found = evidence.combined()
    plan = make_plan(ready.parts, target, code, redo, downloads, lambda commit: commit.evidence == found)
    plan.evidence = found
    target.check_apart(node.leaves, (pair.output for pair in plan.pairs))
    plan.upstream = ready.ledger
    return plan, scratch


def _earlier(target: Target) -> tuple[list[str], Ledger]:
    """The outputs of the last exchange to this target, and its account up to them."""
    folder = Folder(target.first_folder())
    for job in folder.jobs:
        header = job.header
        if set(header.inputs) == {"an exchange"} and all(
            target.could_name(folder.location / name) for name in header.outputs
        ):
            return header.outputs if not target.names else [], Ledger.from_json(header.upstream or {})
    return [], Ledger()
