from typing import Any

import click

from shardmr.cli import options
from shardmr.image.transforms import INTERPOLATIONS, Resize


@click.command("resize")
@options.reading
@click.option("--size", default="256", show_default=True, metavar="N|HxW", help="The shorter side, or the exact size.")
@click.option("--interpolation", type=click.Choice(INTERPOLATIONS), default="bicubic", show_default=True)
@click.option("-f", "--field", metavar="NAMES", help="The image fields, if a sample has several.")
@options.job
def command(size: str, interpolation: str, field: str | None, **given: Any) -> None:
    """Resize every image, and keep the other fields as they are.

    \b
    Example:
      shardmr resize shards/ -o small/ --size 256
    """
    try:
        sides: Any = [int(side) for side in size.lower().replace(",", "x").split("x")]
    except ValueError:
        raise click.BadParameter("give a number such as 256, or HEIGHTxWIDTH.", param_hint="--size") from None
    options.write(options.read(given).map(Resize(sides, interpolation, field=field)), given)
