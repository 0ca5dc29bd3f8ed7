import os

import click

from shardmr.cluster import security


@click.command("private", context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def command(words: tuple[str, ...]) -> None:
    """Run a command so that the Dask schedulers and workers that it starts admit only you.

    They use TLS with the key in ~/.config/shardmr/key.pem (or SHARDMR_KEY), which is made on first use. Every host needs
    that file. The dashboard asks for a token.

    $ shardmr private -- dask scheduler --scheduler-file scheduler.json
    $ shardmr private -- dask worker --scheduler-file scheduler.json
    """
    settings = security.dask_settings(security.lasting_key())
    variables = {"DASK_" + name.upper().replace(".", "__").replace("-", "_"): str(settings[name]) for name in settings}
    os.execvpe(words[0], words, {**os.environ, **variables})
