from typing import Any

import click

from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.common.errors import UsageError
from shardmr.formats.names import BOXES_NAME, MASK_NAME
from shardmr.image.transforms import INTERPOLATIONS, Resize


@click.command("resize")
@options.reading
@option("--size", "The shorter side, or the exact size.", "256", metavar="N|HxW")
@option("--interpolation", "The filter for scaling.", "bicubic", type=click.Choice(INTERPOLATIONS))
@option("-f --field", "The image fields, if a sample has several.", metavar="NAMES")
@option("--masks", "The masks that follow the image, or '' for none.", metavar="NAMES")
@option("--boxes", "The boxes that follow it, or '' for none.", metavar="NAMES")
@options.simplifying
@options.job
def command(
    size: str, interpolation: str, field: str | None, masks: str | None, boxes: str | None, **given: Any
) -> None:
    """Resize every image, and keep the other fields as they are.

    $ shardmr resize shards/ -o small/ --size 256
    """
    try:
        sides: Any = [int(side) for side in size.lower().replace(",", "x").split("x")]
    except ValueError:
        raise click.BadParameter("give a number such as 256, or HEIGHTxWIDTH.", param_hint="--size") from None
    dataset = options.read(given)
    if dataset._source.can_reread():
        _check_none_left_behind(next(iter(dataset), {}), field, masks, boxes)
    resize = Resize(sides, interpolation, field=field, masks=masks or None, boxes=boxes or None)
    options.write(options.simplified(dataset, field, given).map(resize), given)


def _check_none_left_behind(first: Any, field: str | None, masks: str | None, boxes: str | None) -> None:
    for flag, given, usual in (("--masks", masks, MASK_NAME), ("--boxes", boxes, BOXES_NAME)):
        if (
            given is None
            and (name := next((own for own in first if usual.fullmatch(own)), None))
            and name not in (field or "")
        ):
            raise UsageError(
                f"{name} would no longer fit its image. Pass {flag} {name} to move it too, or {flag} '' to leave it."
            )
