import os
import shlex
from collections import Counter
from typing import Any
from urllib.parse import quote

import click

from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.cli.shell_lines import filled
from shardmr.common.errors import JobError, printable
from shardmr.monitor.progress import StatusLine, counted
from shardmr.run.gather.shell_tasks import CommandOptions, run_commands
from shardmr.storage import patterns
from shardmr.storage.commits import short_hash
from shardmr.storage.location import Location


@click.command("each", context_settings={"allow_interspersed_args": False})
@option("-s --shards specs", "The values, such as '{0000..0999}'.", metavar="PATTERN", multiple=True, required=True)
@option("-p --pool", "Commands at once. [default: one a core or worker thread]", type=click.IntRange(1))
@option("--retries", "More tries after a failure.", 2, type=click.IntRange(0))
@option("--timeout", "The time that one try may take.", type=click.FloatRange(0, min_open=True), metavar="SECONDS")
@option("--logs", "Gets VALUE.log for each value.", "shardmr-logs", metavar="FOLDER")
@option("--dry-run", "Print the commands, and run none.", is_flag=True)
@options.worker_timeout
@options.cluster
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def command(specs: tuple[str, ...], words: tuple[str, ...], logs: str, dry_run: bool, **given: Any) -> None:
    """Run a command once for each value, with {} replaced, as Dask tasks. The exit status is 1 if any fails.

    A command in one quoted word goes to the shell, and the value is only ever data.

    $ shardmr each -s '{0000..0999}' -- tarproc -c 'ocr *.png' scanned-{}.tar -o ocr-{}.tar
    """
    values = [value for spec in specs for value in patterns.expand(spec)]
    if twice := [value for value, count in Counter(values).items() if count > 1]:
        raise click.UsageError(f"The value {twice[0]} comes twice.")
    commands: dict[str, Any] = {value: _filled(words, value) for value in values}
    if dry_run:
        return click.echo("\n".join(printable(shlex.join(line)) for line in commands.values()))
    folder, failures = Location.of(logs), {}
    how = CommandOptions(os.getcwd(), given["retries"], given["timeout"])
    for value, (problem, said) in run_commands(
        commands, how, given["client"], given["pool"], given["worker_timeout"], not given["quiet"]
    ):
        name = quote(value, safe="", errors="surrogateescape")
        log = folder / f"{name if len(name) < 200 else name[:180] + short_hash(value)}.log"
        log.write(said, durable=False)
        if problem:
            failures[value] = printable(f"{value}: {problem}; see {log}")
    if failures:
        head = (
            f"{len(failures):,} of {counted(len(values), 'command')} failed. To run only those again, give -s for each."
        )
        raise JobError("\n  ".join([head, *(failures[value] for value in values if value in failures)]))
    StatusLine(not given["quiet"]).say(f"{counted(len(values), 'command')} succeeded. The logs are in {folder}")


def _filled(words: tuple[str, ...], value: str) -> list[str]:
    if len(words) == 1 and not os.path.exists(words[0]):
        return filled(words[0], {"": value})
    return [word.replace("{}", value) for word in words]
