from typing import Any

import click

import shardmr
from shardmr.cli import options
from shardmr.cli.options import option


@click.command("pack")
@click.argument("folder")
@option("-n --samples --samples-per-shard samples", "Samples a shard.", 1000, type=options.Count())
@options.job
def command(folder: str, samples: int, **given: Any) -> None:
    """Pack loose files into shards.

    Files that share a stem make one sample. If they lie in class folders, the field cls numbers those in sorted order.

    $ shardmr pack imagenet/train -o shards/
    """
    options.write(
        shardmr.from_files(folder, samples_per_shard=samples, storage_options=given["storage_options"]), given
    )
