"""The `shardmr` command. Each subcommand is a small module that builds a dataset and runs it."""

import importlib
import os
import signal
import sys
import traceback
from typing import Any

import click

import shardmr

_COMMANDS = (
    "check",
    "dedupe",
    "demo",
    "info",
    "join",
    "map",
    "pack",
    "reshard",
    "resize",
    "shuffle",
    "stats",
    "status",
)


class _Commands(click.Group):
    """Imports only the subcommand that runs, and turns our errors into one message."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command if any(param.name == "verbose" for param in command.params) else _verbose(command)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except shardmr.ShardmrError as error:
            if ctx.meta.get("verbose"):
                traceback.print_exception(error)
            click.echo(f"Error: {error}", err=True)
            ctx.exit(1)
        except KeyboardInterrupt:
            click.echo("Interrupted. A job resumes if you run it again.", err=True)
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush it again at exit
            ctx.exit(0)


def _note_verbose(ctx: click.Context, _: click.Parameter, value: bool) -> None:
    ctx.meta["verbose"] = value or ctx.meta.get("verbose")


_verbose = click.option(
    "--verbose", is_flag=True, expose_value=False, callback=_note_verbose, help="Show the traceback of an error."
)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(shardmr.__version__)
@_verbose
def main() -> None:
    """Process WebDataset tar shards on Dask, and stream them into training. Try `shardmr demo`."""
