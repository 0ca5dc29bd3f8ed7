import os
import shlex
from typing import Any

import click
import xxhash

from shardmr.cli import options, streams
from shardmr.cli.options import option
from shardmr.common.errors import UsageError
from shardmr.ops.shell import DROP_STATUS, SHELL
from shardmr.processes.spawn import cpu_count
from shardmr.run.jobs.outputs import Target
from shardmr.run.jobs.sinks import TarSink

_FOR_STREAMS = "sources partial cache_dir storage_options out pool ordered timeout profile quiet"


@click.command("proc", epilog=f"The exit status {DROP_STATUS} drops the sample. Any other but 0 is a failure.")
@click.argument("sources", metavar="[SHARDS]...", nargs=-1)
@options.read_options
@option("-c --command line", "The shell command.", metavar="COMMAND")
@option("-s --script", "A script to run in its place.", metavar="FILE")
@option(
    "-e --on-error --error-handling on_error",
    "After a failure: stop, leave the sample out, or keep its files as they are.",
    "abort",
    type=click.Choice(["abort", "skip", "ignore"]),
)
@option("-b --base", "The files' name before the field.", "sample")
@option("-S --subdirs", "Make a sample of each subfolder that the command leaves.", is_flag=True)
@option("--count", "Stop after this many input samples.", type=click.IntRange(0))
@option(
    "-o --output out", "A shard; or for a job, a folder or a pattern. [default: stdout]", metavar="OUT", default="-"
)
@options.task
@options.job_options
def command(
    line: str | None, script: str | None, on_error: Any, base: str, subdirs: bool, count: int | None, **given: Any
) -> None:
    """Run a shell command on every sample.

    It runs in a folder that holds sample.__key__ and a file sample.FIELD for each field, and the files sample.* that it
    leaves are the result. With a folder or a pattern as -o, this is a job on Dask: it makes a shard of each input,
    resumes, and keeps skipped samples in quarantine.

    $ shardmr proc -p 8 -c 'gm mogrify -resize 256x256 sample.jpg' small.tar > out.tar
    """
    if (line is None) == (script is None):
        raise click.UsageError("Give either -c COMMAND or -s SCRIPT.")
    line = line or _run_script(script or "")
    how: dict[str, Any] = {"base": base, "subdirs": subdirs}
    context = click.get_current_context()
    wants_job = any(
        context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
        for name in given.keys() - _FOR_STREAMS.split()
    )
    is_device = os.path.exists(given["out"]) and not os.path.isdir(given["out"])
    if wants_job or not (is_device or len(Target(given["out"], None, TarSink()).names) == 1):
        if on_error == "skip" and not given["max_failures"] and given["max_failure_rate"] is None:
            given["max_failure_rate"] = 1
        given["sources"] = given["sources"] or ["-"]
        dataset = streams.limited(options.read(given), count)
        return options.write(dataset.shell(line, on_error="abort" if on_error == "skip" else on_error, **how), given)
    source, calls = streams.read(given), cpu_count() if given["pool"] is None else max(given["pool"], 1)
    dataset = streams.limited(source, count)
    with options.profiled(given["profile"]):
        processed = dataset.shell(
            line, calls, on_error=on_error, timeout=given["timeout"], ordered=given["ordered"], **how
        )
        streams.write(processed, given, source)


def _run_script(path: str) -> str:
    """The comment makes a rerun notice an edit."""
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError as error:
        raise UsageError(f"Cannot read the script {path}: {error.strerror}. Check the name.") from None
    first = content.partition(b"\n")[0].decode(errors="replace")
    runner = [] if os.access(path, os.X_OK) else first[2:].split() if first.startswith("#!") else [SHELL[0]]
    return f"{shlex.join([*runner, os.path.abspath(path)])} # {xxhash.xxh3_64_hexdigest(content)}"
