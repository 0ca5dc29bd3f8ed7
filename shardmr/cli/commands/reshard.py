from typing import Any

import click

from shardmr.cli import options


@click.command("reshard")
@options.reading
@click.option("-n", "--samples", type=options.Count(), help="The most samples in a shard.")
@click.option("-s", "--size", type=options.Bytes(), help="The most bytes in a shard, such as 1e9 or 500MB.")
@options.exchange
def command(samples: int | None, size: float | None, rekey: bool, **given: Any) -> None:
    """Cut the samples, in order, into even shards.

    \b
    Example:
      shardmr reshard uneven/ -o even/ --size 500MB
    """
    if samples is None and size is None:
        raise click.UsageError("Give --samples, --size or both.")
    options.write(options.read(given).reshard(samples, size, rekey=rekey), given)
