from typing import Any

import click

import shardmr
from shardmr.cli import options


@click.command("pack")
@click.argument("folder")
@click.option(
    "-n",
    "--samples",
    "--samples-per-shard",
    "samples",
    type=options.Count(),
    default=1000,
    show_default=True,
    help="Samples a shard.",
)
@options.job
def command(folder: str, samples: int, **given: Any) -> None:
    """Pack loose files into shards.

    Files that share a stem make one sample. If they lie in class folders, the field cls numbers those in sorted order.

    \b
    Example:
      shardmr pack imagenet/train -o shards/
    """
    options.write(
        shardmr.from_files(folder, samples_per_shard=samples, storage_options=given["storage_options"]), given
    )
