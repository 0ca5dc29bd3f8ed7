from typing import Any

import click

import shardmr
from shardmr.cli import options
from shardmr.cli.options import option


@click.command("pack")
@click.argument("folder")
@option("-n --samples --samples-per-shard samples", "Samples a shard.", 1000, type=options.Count())
@option("--classes", "The class folders in order, such as cat,dog. [default: all, sorted]", metavar="NAMES")
@option("--no-classes", "Give no field cls.", is_flag=True)
@option("--dotted-fields/--no-dotted-fields", "Make a.seg.png the field seg.png of the sample a.", default=None)
@option("--metadata/--no-metadata", "Add the columns of metadata.csv, or pack it as any other file.", default=None)
@options.job
def command(folder: str, samples: int, classes: str | None, no_classes: bool, **given: Any) -> None:
    """Pack loose files into shards.

    Files that share a stem make one sample. If they lie in class folders, the field cls numbers those in sorted order.

    $ shardmr pack imagenet/train -o shards/
    """
    if classes is not None and no_classes:
        raise click.UsageError("Give --classes or --no-classes, not both.")
    names: Any = [name.strip() for name in classes.split(",")] if classes and "," in classes else classes
    dataset = shardmr.from_files(
        folder,
        samples_per_shard=samples,
        classes=False if no_classes else names,
        dotted_fields=given.pop("dotted_fields"),
        metadata=given.pop("metadata"),
        storage_options=given["storage_options"],
    )
    options.write(dataset, given)
