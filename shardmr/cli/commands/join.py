from typing import Any

import click

import shardmr
from shardmr.cli import options


@click.command("join")
@options.reading
@click.option("--with", "other", metavar="OTHER", help="Shards or a table. [default: the last argument]")
@click.option(
    "--how", type=click.Choice(["inner", "left"]), default="inner", help="left keeps samples without a match."
)
@click.option("-k", "--key", metavar="FIELD", default="__key__", show_default=True, help="The field to match.")
@click.option("--other-key", metavar="FIELD", help="The other side's field or column. [default: the same]")
@click.option("--delimiter", metavar="CHARACTER", help="The table's delimiter. [default: worked out]")
@options.table
@options.exchange
def command(other: Any, how: Any, key: str, other_key: str | None, rekey: bool, **given: Any) -> None:
    """Add fields from other shards, or columns from a table, by key.

    \b
    Example:
      shardmr join images/ captions.csv -o captioned/ --how left
    """
    if other is None:
        *given["sources"], other = given["sources"]
        if not given["sources"]:
            raise click.UsageError("Name the shards, and then what to join them with.")
    dialect = {name: given.pop(name) for name in ("delimiter", "encoding", "header_line")}
    if any(dialect.values()):
        other = shardmr.from_table(other, **dialect, storage_options=given["storage_options"])
    dataset = options.read(given).join(other, how, key=key, other_key=other_key, rekey=rekey, ordered=given["ordered"])
    options.write(dataset, given)
