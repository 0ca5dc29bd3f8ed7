import os
import subprocess
import sys
from typing import Any

import click

from shardmr.cli import options, streams
from shardmr.cli.options import option
from shardmr.cli.shell_lines import filled
from shardmr.common.errors import DisorderError, ShardmrError, UsageError
from shardmr.formats.compression import by_name, shard_suffix
from shardmr.monitor.progress import counted
from shardmr.ops.shell import kill_command, outcome
from shardmr.storage import patterns
from shardmr.storage.location import Location
from shardmr.storage.writers import ShardWriter, StreamWriter


class _EnoughError(Exception):
    pass


class _Splitter(ShardWriter):
    most: int | None = None

    def _open(self, name: str) -> StreamWriter:
        if len(self.shards) == self.most:
            raise _EnoughError
        return StreamWriter(name, storage_options=self._options)


@click.command("split")
@streams.inputs
@option("-n --samples --num-samples", "The most samples in a shard.", 100_000, type=options.Count())
@option("-s --size --max-size", "The most bytes of a shard on disk.", "1e9", type=options.Bytes())
@option("-o --output out", "A prefix, or a pattern with {shard:04d} or %04d.", "shard", metavar="OUT")
@option("-z --compress", "Write .tgz files.", is_flag=True)
@option("--maxshards", "Stop after this many shards.", type=click.IntRange(1))
@option("--start", "The first shard's number.", type=click.IntRange(0), default=0)
@option(
    "-C --command after",
    "Run after each shard, with {shard}, {abspath}, {basename} and {dirname} filled in.",
    metavar="COMMAND",
)
@options.quiet
def command(out: str, compress: bool, maxshards: int | None, start: int, after: str | None, **given: Any) -> None:
    """Cut a stream of samples into numbered shards. No sample is cut in two.

    $ tar -cf - --sort=name -C /data train | shardmr split -s 1e9 -o train
    """
    dataset, pattern = streams.read(given), _pattern(out, compress)
    url = Location.of(pattern).url
    streams.check_apart(
        dataset, lambda name: patterns.matches_numbered(url if "://" in url else os.path.realpath(url), name)
    )

    def announce(name: str) -> None:
        if not given["quiet"]:
            click.echo(f"Wrote {Location.of(name).label if '://' in name else name}", err=True)
        if after:
            _run(after, name)

    writer = _Splitter(
        pattern,
        given["samples"],
        given["size"],
        post=announce,
        start_shard=start,
        storage_options=given["storage_options"],
    )
    writer.most = maxshards
    try:
        with writer:
            streams.write_all(dataset, writer, given["quiet"])
    except DisorderError as error:
        done = writer.shards
        written = f" Samples in the {counted(len(done), 'shard')} from {done[0]} on may lack fields." if done else ""
        raise DisorderError(f"{error}{written}") from None
    except _EnoughError:
        click.echo(f"Stopped after {counted(len(writer.shards), 'shard')}; the input has more samples.", err=True)
    following = Location.of(patterns.numbered(pattern, start + len(writer.shards)), given["storage_options"])
    if following.can_list and following.stat_or_none():
        click.echo(f"Warning: {following} is left from an earlier run, and may read as part of this one.", err=True)


def _pattern(out: str, compress: bool) -> str:
    if not patterns.is_numbered(out):
        suffix = shard_suffix(out)
        prefix = f"{out}shard" if out.endswith("/") else out[: len(out) - len(suffix)]
        return f"{prefix}-%06d{suffix if by_name(out) else '.tgz' if compress else '.tar'}"
    if compress and not by_name(out):
        raise UsageError(f"-z compresses, and {out} names plain tars. End it in .tgz.")
    return out


def _run(template: str, name: str) -> None:
    whole = name if "://" in name else os.path.abspath(name)
    values = {
        "": name,
        "shard": name,
        "abspath": whole,
        "basename": os.path.basename(name),
        "dirname": os.path.dirname(whole),
    }
    process = subprocess.Popen(filled(template, values), stdin=subprocess.DEVNULL, stdout=sys.stderr)
    try:
        status = process.wait()
    finally:
        kill_command(process)
    if status:
        raise ShardmrError(
            f"The command for {name} {outcome(status, None)}. That shard is whole; later ones were not written."
        )
