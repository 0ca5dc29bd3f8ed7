from typing import Any

import click

from shardmr.cli import options
from shardmr.cli.options import option


@click.command("reshard")
@options.reading
@option("-n --samples", "The most samples in a shard.", type=options.Count())
@option("-s --size", "The most bytes in a shard, such as 1e9 or 500MB.", type=options.Bytes())
@options.exchange
def command(samples: int | None, size: float | None, rekey: bool, **given: Any) -> None:
    """Cut the samples, in order, into even shards.

    $ shardmr reshard uneven/ -o even/ --size 500MB
    """
    if samples is None and size is None:
        raise click.UsageError("Give --samples, --size or both.")
    options.write(options.read(given).reshard(samples, size, rekey=rekey), given)
