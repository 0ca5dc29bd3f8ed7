from typing import Any

import click

from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.image.transforms import INTERPOLATIONS, Resize


@click.command("resize")
@options.reading
@option("--size", "The shorter side, or the exact size.", "256", metavar="N|HxW")
@option("--interpolation", "The filter for scaling.", "bicubic", type=click.Choice(INTERPOLATIONS))
@option("-f --field", "The image fields, if a sample has several.", metavar="NAMES")
@options.simplifying
@options.job
def command(size: str, interpolation: str, field: str | None, **given: Any) -> None:
    """Resize every image, and keep the other fields as they are.

    $ shardmr resize shards/ -o small/ --size 256
    """
    try:
        sides: Any = [int(side) for side in size.lower().replace(",", "x").split("x")]
    except ValueError:
        raise click.BadParameter("give a number such as 256, or HEIGHTxWIDTH.", param_hint="--size") from None
    options.write(
        options.simplified(options.read(given), field, given).map(Resize(sides, interpolation, field=field)), given
    )
