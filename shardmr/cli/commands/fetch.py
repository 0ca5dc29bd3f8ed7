from typing import Any

import click

import shardmr
from shardmr.cli import options
from shardmr.cli.options import option


@click.command("fetch")
@click.argument("tables", metavar="TABLE_FILES...", nargs=-1, required=True)
@option("--url", "The column with the URLs.", "url", metavar="NAME")
@option("--to", "The field for the downloads.", "jpg", metavar="FIELD")
@option("-k --key", "The column with the samples' keys. [default: key, or the row's number]", metavar="NAME")
@option("-n --samples --samples-per-shard samples", "Rows a shard.", 10_000, type=options.Count())
@option("--size", "Shrink the images to this shorter side.", type=click.IntRange(1))
@option("--concurrency", "Requests at once, in each task.", 64, type=click.IntRange(1))
@option("--per-host", "Requests at once to one host, from each process.", 64, type=click.IntRange(1))
@option("--retries", "Further tries of a request that may pass.", 2, type=click.IntRange(0))
@option("--max-bytes", "The largest download.", "50MB", type=options.Bytes())
@option("--max-redirects", "Redirects to follow.", 5, type=click.IntRange(0))
@option("--checksum", "A column with each file's MD5 or SHA, to verify.", metavar="NAME")
@option("--honor-opt-outs/--ignore-opt-outs", "Whether X-Robots-Tag may forbid a file's use.", default=True)
@option("--robots", "Leave out what robots.txt forbids.", is_flag=True)
@option("--proxy", "A proxy for all requests. [default: as http_proxy and the like say]", metavar="URL")
@option("--allow-private", "Also fetch from private and loopback addresses.", is_flag=True)
@option("--delimiter", "The table's delimiter. [default: worked out]", metavar="CHARACTER")
@options.table
@options.simplifying
@options.job
def command(tables: tuple[str, ...], key: str | None, samples: int, size: int | None, **given: Any) -> None:
    """Download the URLs of a table into shards, with its other columns.

    Here --timeout is the time for one try of a request, 10 s by default. Unless --max-failures or --max-failure-rate
    is given, half of the samples may fail.

    $ shardmr fetch urls.parquet -o raw/ --size 256 --into json
    """
    rows = shardmr.from_table(
        list(tables),
        key,
        samples_per_shard=samples,
        storage_options=given["storage_options"],
        **options.table_options(given),
    )
    names = (
        "url to concurrency per_host retries max_bytes max_redirects checksum honor_opt_outs robots proxy allow_private"
    )
    timeout = given.pop("timeout")
    dataset = rows.fetch(
        **{name: given.pop(name) for name in names.split()}, timeout=10 if timeout is None else timeout
    )
    dataset = options.simplified(dataset, field := click.get_current_context().params["to"].lower(), given)
    if size:
        dataset = dataset.map(shardmr.image.Resize(size, upscale=False, field=field))
    if not options.is_given("max_failures") and given["max_failure_rate"] is None:
        given["max_failure_rate"] = 0.5
    options.write(dataset, given)
