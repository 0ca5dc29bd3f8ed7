from contextlib import suppress
from dataclasses import replace
from typing import Any

import click

from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.common.errors import UsageError
from shardmr.plan.subsets import as_subset
from shardmr.run.tasks.options import Options
from shardmr.run.views.tables import TableColumns


@click.command("browse")
@options.reading
@option("--table", "A table with more columns, matched on its column key.", metavar="FILE")
@option("--masks", "The fields to draw as masks. [default: palette images, mask* and seg*]", "", metavar="NAMES")
@option("--boxes", "The fields to draw as xyxy boxes. [default: boxes.npy]", "", metavar="NAMES")
@option("--port", "The port on loopback. [default: a free one]", 0, type=click.IntRange(0, 65535))
@options.cluster
@options.storage_options
def command(
    table: str | None, masks: str, boxes: str, port: int, client: str | None, quiet: bool, **given: Any
) -> None:
    """Serve a page to look through samples: by key, sorted or filtered by a column, or those that failed. Take their keys away.

    $ shardmr browse shards/
    $ shardmr browse s3://bucket/raw/ --table scores/ --port 8000
    """
    from shardmr.viewing.browser import Browser
    from shardmr.viewing.server import Server

    dataset = options.read(given)
    subset = as_subset((dataset.with_columns(table) if table else dataset)._pipeline(), "browse")[0]
    steps = (replace(own, fills_gaps=True) if isinstance(own, TableColumns) else own for own in subset.steps)
    subset = replace(subset, steps=tuple(steps))

    def listing() -> Any:
        parts = subset.inner.finished_parts()
        if once := next((part for part in parts if not part.is_repeatable), None):
            raise UsageError(f"{once.label} can be read only once. Save it as a file, and browse that.")
        return subset.selector(parts)

    settings = Options(client, progress=False if quiet else None)
    browser = Browser(listing, subset.home(), settings, masks.lower().split(), boxes.lower().split())
    try:
        server = Server(browser, port)
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
    with server, suppress(KeyboardInterrupt):
        click.echo(f"Open {server.url} in a browser. Ctrl-C ends this.")
        server.serve_forever()
