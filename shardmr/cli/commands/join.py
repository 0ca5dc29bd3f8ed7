from typing import Any

import click

import shardmr
from shardmr.cli import options
from shardmr.cli.options import option


@click.command("join")
@options.reading
@option("--with other", "Shards or a table. [default: the last argument]", metavar="OTHER")
@option(
    "--how",
    "left keeps samples without a match, and anti only those.",
    type=click.Choice(["inner", "left", "anti"]),
    default="inner",
)
@option("--replace", "Where both have a field, take the other side's.", is_flag=True)
@option("-k --key", "The field to match.", "__key__", metavar="FIELD")
@option("--other-key", "The other side's field or column. [default: the same]", metavar="FIELD")
@option("--delimiter", "The table's delimiter. [default: worked out]", metavar="CHARACTER")
@options.table
@options.exchange
def command(other: Any, how: Any, key: str, other_key: str | None, replace: bool, rekey: bool, **given: Any) -> None:
    """Add fields from other shards, or columns from a table, by key.

    $ shardmr join images/ captions.csv -o captioned/ --how left
    """
    if other is None:
        *given["sources"], other = given["sources"]
        if not given["sources"]:
            raise click.UsageError("Name the shards, and then what to join them with.")
    dialect = options.table_options(given)
    if dialect:
        other = shardmr.from_table(other, **dialect, storage_options=given["storage_options"])
    dataset = options.read(given).join(
        other, how, replace=replace, key=key, other_key=other_key, rekey=rekey, ordered=given["ordered"]
    )
    options.write(dataset, given)
