from typing import Any

import click

from shardmr.cli import options
from shardmr.cli.options import option


@click.command("dedupe")
@options.reading
@option("-k --key", "The field to compare.", "__key__", metavar="FIELD")
@options.exchange
def command(key: str, rekey: bool, **given: Any) -> None:
    """Keep the first sample for each content of a field.

    $ shardmr dedupe crawled/ -o unique/ --key jpg
    """
    options.write(options.read(given).distinct(key, rekey=rekey, ordered=given["ordered"]), given)
