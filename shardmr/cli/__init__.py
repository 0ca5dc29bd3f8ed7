"""The `shardmr` command. Each subcommand is a small module that builds a dataset and runs it."""

import functools
import importlib
import inspect
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem

import shardmr
from shardmr import native
from shardmr.common import settings
from shardmr.ops.failures import Caught
from shardmr.processes.spawn import stopping_on_sigterm
from shardmr.storage.origins import assigned

_COMMANDS = {
    "Jobs, a Dask task a shard": (
        "pack",
        "fetch",
        "map",
        "resize",
        "reshard",
        "shuffle",
        "dedupe",
        "join",
        "remove",
        "stats",
        "each",
    ),
    "Streams": ("cat", "pcat", "split", "create", "sort", "proc", "tsv", "first", "show"),
    "Clusters": ("submit", "jobs", "status", "logs", "cancel", "private"),
    "Looking": ("browse", "info", "check", "index"),
    "Others": ("demo", "completion"),
}
_OLD_NAMES = {
    "tar2tsv": "tsv", "tarcat": "cat", "tarcats": "cat", "tarcreate": "create", "tarfirst": "first", "tarpcat": "pcat",
    "tarproc": "proc", "tarscat": "cat", "tarshow": "show", "tarsort": "sort", "tarsplit": "split", "tsv2tar": "create",
}  # fmt: skip
_LOCATIONS = ("sources", "folder", "tables", "plan", "base", "roots", "job", "out")
_SECOND_LOCATIONS = ("other", "against", "table", "scratch", "clusters", "sheet", "wids", "dali", "key_file")
_SETTINGS: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


class _Commands(click.Group):
    """Imports only the subcommand that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _COMMANDS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in self.list_commands(ctx) else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(10), _load(name).get_short_help_str(110)) for name in names])


class _FileName(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")]


@functools.cache
def _load(name: str) -> click.Command:
    command: click.Command = _verbose(importlib.import_module(f"{__name__}.commands.{name}").command)
    assert command.callback is not None
    # Lines of a docstring that start with "$" are its examples, which click must not wrap.
    text, *examples = inspect.cleandoc(command.help or "").split("\n$ ")
    command.help = "\n  ".join([f"{text}\n\b\nExample:", *examples])
    command.callback = _with_plain_errors(command.callback)
    for param in command.params:
        if param.type is click.STRING and re.search(
            "SHARDS|FILE|FOLDER|OUT|OTHER", param.metavar or param.name.upper()
        ):
            param.type = _FileName()
    return command


def _with_plain_errors(run: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(**given: Any) -> None:
        ctx = click.get_current_context()
        try:
            with stopping_on_sigterm():
                settings.check_environment()
                run(**_with_options_by_origin(given))
                sys.stdout.flush()
        except (click.ClickException, click.exceptions.Exit):
            raise
        except KeyboardInterrupt:
            click.echo("Interrupted." + " A job resumes if you run it again." * ("existing" in given), err=True)
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            _abandon_stdout()
        except Exception as error:
            if ctx.meta.get("verbose"):
                traceback.print_exception(error)
            is_ours = isinstance(error, shardmr.ShardmrError | OSError) or ctx.meta.get("verbose")
            click.echo(f"Error: {Caught.of(error).summary}{'' if is_ours else ' (--verbose shows where)'}", err=True)
            try:
                sys.stdout.flush()
            except OSError:
                _abandon_stdout()
            ctx.exit(1)

    return guarded


def _with_options_by_origin(given: dict[str, Any]) -> dict[str, Any]:
    """A command has one --storage-options for all that it names, and credentials must reach only their own server."""
    if not given.get("storage_options"):
        return given

    def named(*parameters: str) -> list[str]:
        values = (given.get(name) or () for name in parameters)
        words = [word for value in values for word in ([value] if isinstance(value, str) else value)]
        return [piece for word in words for piece in word.split("::")]

    first, second = named(*_LOCATIONS), named(*_SECOND_LOCATIONS)
    if "other" in given and not given["other"]:  # join's last argument
        second = [*second, *given["sources"][-1:]]
        first = named(*_LOCATIONS[1:]) + list(given["sources"][:-1])
    return {**given, "storage_options": assigned(given["storage_options"], first, second)}


def _abandon_stdout() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush it again at exit


def _note_verbose(ctx: click.Context, _: click.Parameter, value: bool) -> None:
    ctx.meta["verbose"] = value or ctx.meta.get("verbose")


_verbose = click.option(
    "-v", "--verbose", is_flag=True, expose_value=False, callback=_note_verbose, help="Show the traceback of an error."
)


@click.group(cls=_Commands, context_settings=_SETTINGS)
@click.version_option(shardmr.__version__, message=f"%(prog)s, version %(version)s\n{native.summary()}")
@_verbose
def main() -> None:
    """Process WebDataset tar shards on Dask, and stream them into training. Try `shardmr demo`."""


def by_old_name() -> None:
    """The entry point of the commands that keep the names of the tarproc tools."""
    _load(_OLD_NAMES[os.path.basename(sys.argv[0])]).main(**_SETTINGS)
