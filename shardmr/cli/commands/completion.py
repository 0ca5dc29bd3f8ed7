import click
from click.shell_completion import get_completion_class

from shardmr.cli import main


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def command(shell: str) -> None:
    """Print the script that completes commands, flags and file names in a shell.

    $ eval "$(shardmr completion bash)"
    """
    kind = get_completion_class(shell)
    assert kind is not None
    click.echo(kind(main, {}, "shardmr", "_SHARDMR_COMPLETE").source())
