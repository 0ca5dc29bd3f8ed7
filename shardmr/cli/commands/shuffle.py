from typing import Any

import click

from shardmr.cli import options


@click.command("shuffle")
@options.reading
@options.seed
@options.exchange
def command(seed: int, rekey: bool, **given: Any) -> None:
    """Shuffle all samples uniformly, across shards.

    $ shardmr shuffle sorted/ -o shuffled/ --seed 1
    """
    options.write(options.read(given).shuffle_all(seed, rekey=rekey), given)
