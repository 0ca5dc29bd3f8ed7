from typing import Any

import click

from shardmr.cli import options


@click.command("dedupe")
@options.reading
@click.option("-k", "--key", metavar="FIELD", default="__key__", show_default=True, help="The field to compare.")
@options.exchange
def command(key: str, rekey: bool, **given: Any) -> None:
    """Keep the first sample for each content of a field.

    \b
    Example:
      shardmr dedupe crawled/ -o unique/ --key jpg
    """
    options.write(options.read(given).distinct(key, rekey=rekey, ordered=given["ordered"]), given)
