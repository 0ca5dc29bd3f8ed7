"""The arguments that several commands share, so that they mean the same everywhere."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

import shardmr
from shardmr.processes.spawn import cpu_count

Command = Callable[..., Any]


def option(names: str, help: str, shown_default: Any = None, **settings: Any) -> Callable[[Command], Command]:
    """A click option with these names. A default given by position appears in the help."""
    shown = {} if shown_default is None else {"default": shown_default, "show_default": True}
    return click.option(*names.split(), help=help, **settings, **shown)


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


storage_options = option(
    "--storage-options",
    "Options for the store's fsspec driver.",
    metavar="JSON",
    envvar="SHARDMR_STORAGE_OPTIONS",
    callback=_json_object,
)
as_json = option("--json as_json", "Print JSON.", is_flag=True)
sources = click.argument("sources", metavar="SHARDS...", nargs=-1, required=True)
read_options = together(
    option("--partial", "Read what an unfinished job has made so far.", is_flag=True),
    option("--cache-dir", "Keep local copies of the input shards here.", metavar="FOLDER"),
)
reading = together(sources, read_options)
quiet = option("-q --quiet", "Show no progress.", is_flag=True)
seed = option("--seed", "Fixes the shuffled order.", 0, type=int)
worker_timeout = option("--worker-timeout", "How long to wait for a cluster's workers.", type=float, metavar="SECONDS")
where = option(
    "--scheduler --cluster --scheduler-file --client client",
    'A Dask scheduler, its file, a cluster file, "local" or "inline". [default: SHARDMR_CLUSTER, or local]',
    metavar="ADDRESS|FILE",
)
cluster = together(where, quiet)
job_options = together(
    option(
        "-p --pool --parallel", "Samples at once, for each shard. [default: fill the cores]", type=click.IntRange(0)
    ),
    option("--ordered/--unordered", "Keep the samples' order, or write them as they finish.", default=True),
    option("--max-failures", "How many samples may be set aside.", type=click.IntRange(0), default=0),
    option("--max-failure-rate", "The same, as a share of all samples.", type=click.FloatRange(0, 1)),
    option("--retry-failed", "Run the failed samples of finished shards again.", is_flag=True),
    option(
        "--existing",
        "Reuse finished shards if nothing changed, trust them, or redo them.",
        "check",
        type=click.Choice(["check", "keep", "overwrite"]),
    ),
    option("--version", "Stands for the code when a rerun checks for change.", metavar="TEXT"),
    option("--quality", "JPEG and WebP quality.", 90, type=click.IntRange(1, 100)),
    option("--timeout", "The time that one sample may take.", type=float, metavar="SECONDS"),
    option("--dry-run", "Say what would run, and why.", is_flag=True),
    option("--profile", "Save a timeline (.svg, .png) or a Chrome trace (.json).", metavar="FILE"),
    worker_timeout,
    cluster,
    storage_options,
)
_output = option("-o --output out", "A folder, or a pattern with %06d.", metavar="OUT", required=True)
task = option("--task", "Write only share I of N, counted from 0, as one task of a job array.", metavar="I/N")
job = together(_output, task, job_options)
table = together(
    option("--encoding", "The table's encoding. [default: UTF-8 or UTF-16]"),
    option("--header-line", "The line of the table's header. [default: worked out]", type=click.IntRange(1)),
    option("--names", 'The columns of a table without a header, such as "txt url".', metavar="NAMES"),
    option("--quoting/--no-quoting", "Whether cells may be in quotes. [default: worked out]", default=None),
    option("--columns", "Read only these columns.", metavar="NAMES"),
    option("--into", "Gather the small columns in one field, such as json.", metavar="FIELD"),
    option("--recursive", "Also read the tables in a folder's subfolders.", is_flag=True),
)
simplifying = together(
    option("--first-frame", "Of an image with several frames or pages, keep the first.", is_flag=True),
    option("--eight-bits", "Cut images with more bits to 8.", is_flag=True),
)
scratch = option("--scratch", "For spills; all workers must reach it. [default: in OUT]", metavar="FOLDER")
exchange = together(
    option("--rekey", "Give every sample a new key, if keys clash.", is_flag=True), scratch, _output, job_options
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


def table_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of `delimiter` and the `table` options that were given, for `from_table`. All are taken out of `options`."""
    names = ("delimiter", "encoding", "header_line", "names", "quoting", "columns", "into")
    found = {name: options.pop(name) for name in names} | {"recursive": options.pop("recursive") or None}
    found["delimiter"] = "\t" if found["delimiter"] in ("\\t", "tab") else found["delimiter"]
    for name in ("names", "columns"):
        found[name] = str(found[name]).split(",") if "," in (found[name] or "") else found[name]
    return {name: value for name, value in found.items() if value is not None}


def is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is not click.core.ParameterSource.DEFAULT


def read(options: dict[str, Any], **more: Any) -> shardmr.Dataset:
    """The dataset that the `reading` options name. They are taken out of `options`."""
    reading = {name: options.pop(name) for name in ("partial", "cache_dir")}
    return shardmr.read(list(options.pop("sources")), **reading, **more, storage_options=options["storage_options"])


def simplified(dataset: shardmr.Dataset, field: str | None, options: dict[str, Any]) -> shardmr.Dataset:
    """The dataset after the `simplifying` options, which are taken out of `options`."""
    for name, op in {"first_frame": shardmr.image.FirstFrame, "eight_bits": shardmr.image.EightBits}.items():
        dataset = dataset.map(op(field=field)) if options.pop(name) else dataset
    return dataset


def write(dataset: shardmr.Dataset, options: dict[str, Any]) -> None:
    """Run a job with the `job` options, and print its report."""
    progress = False if options.pop("quiet") else None
    if (share := options.pop("task", None)) is not None:
        if not (found := re.fullmatch(r"(\d{1,6})/(\d{1,6})", share.strip())) or int(found[1]) >= int(found[2]):
            raise click.BadParameter("give I/N, with I from 0 to N - 1, as in 3/100.", param_hint="--task")
        dataset = dataset.split(int(found[2]))[int(found[1])]
        options["client"] = options["client"] or "inline"
        if options["client"] == "inline" and options["pool"] is None and cpu_count() > 1:
            options["pool"] = cpu_count()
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
