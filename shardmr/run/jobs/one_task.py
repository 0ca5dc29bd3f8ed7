"""Decides whether a job after `take`, `skip` or `mix` runs them in one task, which gives one shard."""

from shardmr.run.exchange.coordinator import Node
from shardmr.run.jobs.outputs import Target
from shardmr.run.tasks.options import Options
from shardmr.sources.base import Pipeline
from shardmr.storage.commits import code_change
from shardmr.storage.job_files import Folder


def wants_one_task(pipeline: Pipeline, target: Target, options: Options) -> bool:
    """It does if the user named one file, or if the output was made that way, so that it is reused."""
    source, folder = pipeline.source, Folder(target.first_folder())
    if len(target.names) == 1 and not source.branches:
        return True
    for job in folder.jobs if options.existing != "overwrite" else ():
        first = job.header.outputs[0]
        if not target.could_name(folder.location / first):
            continue
        if not source.branches and job.header.inputs == [""]:
            return True
        if source.branches and (commits := folder.commits(job.header.outputs)):
            node = Node.of(source, lambda leaf: leaf.finished_parts(target.own), options.version, folder.location)
            return any(not code_change(commit.code[: len(node.code)], node.code) for commit in commits.values())
    return False
