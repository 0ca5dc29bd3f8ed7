"""The arguments that several commands share, so that they mean the same everywhere."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

import shardmr

Command = Callable[..., Any]


def together(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda done, add: add(done), reversed(decorators), command)


def _json_object(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, Any] | None:
    try:
        value = None if text is None else json.loads(text)
    except ValueError:
        value = text
    if not isinstance(value, dict | None):
        raise click.BadParameter("it must be a JSON object, such as '{\"anon\": true}'.")
    return value


storage_options = click.option(
    "--storage-options",
    metavar="JSON",
    envvar="SHARDMR_STORAGE_OPTIONS",
    callback=_json_object,
    help="Options for the store's fsspec driver.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
sources = click.argument("sources", metavar="SHARDS...", nargs=-1, required=True)
read_options = together(
    click.option("--partial", is_flag=True, help="Read what an unfinished job has made so far."),
    click.option("--cache-dir", metavar="FOLDER", help="Keep local copies of the input shards here."),
)
reading = together(sources, read_options)
quiet = click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
seed = click.option("--seed", type=int, default=0, show_default=True, help="Fixes the shuffled order.")
worker_timeout = click.option(
    "--worker-timeout", type=float, metavar="SECONDS", help="How long to wait for a cluster's workers."
)
where = click.option(
    "--scheduler", "--cluster", "--scheduler-file", "--client", "client", metavar="ADDRESS|FILE",
    help='A Dask scheduler, its file, a cluster file, "local" or "inline". [default: SHARDMR_CLUSTER, or local]',
)  # fmt: skip
cluster = together(where, quiet)
job_options = together(
    click.option(
        "-p",
        "--pool",
        "--parallel",
        type=click.IntRange(0),
        help="Samples at once, for each shard. [default: fill the cores]",
    ),
    click.option("--ordered/--unordered", default=True, help="Keep the samples' order, or write them as they finish."),
    click.option("--max-failures", type=click.IntRange(0), default=0, help="How many samples may be set aside."),
    click.option("--max-failure-rate", type=click.FloatRange(0, 1), help="The same, as a share of all samples."),
    click.option("--retry-failed", is_flag=True, help="Also redo the shards that had failed samples."),
    click.option(
        "--existing",
        type=click.Choice(["check", "keep", "overwrite"]),
        default="check",
        show_default=True,
        help="Reuse finished shards if nothing changed, trust them, or redo them.",
    ),
    click.option("--version", metavar="TEXT", help="Stands for the code when a rerun checks for change."),
    click.option(
        "--quality", type=click.IntRange(1, 100), default=90, show_default=True, help="JPEG and WebP quality."
    ),
    click.option("--timeout", type=float, metavar="SECONDS", help="The time that one sample may take."),
    click.option("--dry-run", is_flag=True, help="Say what would run, and why."),
    click.option("--profile", metavar="FILE", help="Save a timeline (.svg, .png) or a Chrome trace (.json)."),
    worker_timeout,
    cluster,
    storage_options,
)
job = together(
    click.option("-o", "--output", "out", metavar="OUT", required=True, help="A folder, or a pattern with %06d."),
    job_options,
)
table = together(
    click.option("--encoding", help="The table's encoding. [default: UTF-8 or UTF-16]"),
    click.option("--header-line", type=click.IntRange(1), help="The line of the table's header. [default: worked out]"),
)
scratch = click.option("--scratch", metavar="FOLDER", help="For spills; all workers must reach it. [default: in OUT]")
exchange = together(
    click.option("--rekey", is_flag=True, help="Give every sample a new key, if keys clash."), scratch, job
)


class Bytes(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "bytes"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        found = re.fullmatch(r"(?i)\s*([\d.]+(?:e\d+)?)\s*([kmgt]?)(i?)b?\s*", str(value))
        with suppress(ValueError):
            if found and float(found[1]) > 0:
                return float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2].lower() or " ")
        self.fail("give a number of bytes, such as 1e9 or 500MB.", param, ctx)


class Count(click.IntRange):
    """Also takes 1e5."""

    def __init__(self) -> None:
        super().__init__(1)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        with suppress(ValueError):
            value = int(float(value)) if float(value).is_integer() else value
        return super().convert(value, param, ctx)


def read(options: dict[str, Any]) -> shardmr.Dataset:
    """The dataset that the `reading` options name. They are taken out of `options`."""
    return shardmr.read(
        list(options.pop("sources")),
        partial=options.pop("partial"),
        cache_dir=options.pop("cache_dir"),
        storage_options=options["storage_options"],
    )


def write(dataset: shardmr.Dataset, options: dict[str, Any]) -> None:
    """Run a job with the `job` options, and print its report."""
    progress = False if options.pop("quiet") else None
    with profiled(options.pop("profile")):
        click.echo(dataset.write(**options, progress=progress))


@contextmanager
def profiled(path: str | None) -> Iterator[None]:
    if path is None:
        yield
        return
    from shardmr.monitor.profiles import check_name

    check_name(path)
    with shardmr.profile() as profile:
        yield
    profile.save(path, annotate=True)
    click.echo(profile, err=True)
