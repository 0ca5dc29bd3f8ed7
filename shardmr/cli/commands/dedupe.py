import json
from typing import Any

import click

from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.run.tasks.options import Options, planning_with
from shardmr.storage.location import Location


@click.command("dedupe")
@options.reading
@option("-k --key", "The field to compare.", "__key__", metavar="FIELD")
@option("--near", "Also drop what is only similar: text, images or vectors.", is_flag=True)
@option(
    "--threshold",
    "The least similarity. [default: 0.7 for text, otherwise 0.95]",
    type=click.FloatRange(0, 1, min_open=True),
)
@option("--keep", "Of each cluster, keep the sample with the greatest value here.", metavar="FIELD")
@option("--against", "Also drop what is near to a sample of these.", metavar="SHARDS")
@option("--clusters", "Save each cluster's keys as a line of JSON.", metavar="FILE")
@options.exchange
def command(
    key: str,
    near: bool,
    threshold: float | None,
    keep: str | None,
    against: str | None,
    clusters: str | None,
    rekey: bool,
    **given: Any,
) -> None:
    """Keep the first sample for each content of a field.

    $ shardmr dedupe crawled/ -o unique/ --key jpg
    $ shardmr dedupe crawled/ -o unique/ --key txt --near --against eval/
    """
    dataset = options.read(given)
    if not near:
        if threshold or keep or against or clusters:
            raise click.UsageError("--threshold, --keep, --against and --clusters need --near.")
        return options.write(dataset.distinct(key, rekey=rekey, ordered=given["ordered"]), given)
    if key == "__key__":
        raise click.UsageError("--near needs the field to compare, as in --key txt or --key jpg.")
    if clusters and not given["dry_run"]:
        with planning_with(Options(given["client"], progress=not given["quiet"], scratch=given["scratch"])):
            found = dataset.near_clusters(key, threshold, keep=keep, against=against)
        lines = (json.dumps({"first": first, "others": others}) + "\n" for first, *others in found)
        Location.of(clusters, given["storage_options"]).write("".join(lines).encode())
    options.write(dataset.distinct_near(key, threshold, keep=keep, against=against, rekey=rekey), given)
