import os
from collections.abc import Iterator
from typing import Any

import click

from shardmr.cli import streams
from shardmr.cli.options import option
from shardmr.errors import FieldError, UsageError, printable
from shardmr.formats import codecs
from shardmr.formats.codecs.media import measure
from shardmr.formats.names import is_meta
from shardmr.monitor.progress import counted, size
from shardmr.storage.location import Location

_SHOWN = 70
_ON_A_SHEET = 64


@click.command("show")
@streams.inputs
@streams.count
@option("-f --fields --field", "The fields to draw on a sheet. [default: all]", metavar="NAMES")
@option("-o --sheet --output", f"Write a contact sheet, .png or .html, of {_ON_A_SHEET} samples or -c.", metavar="FILE")
@option("--labels", "The fields to put under an image.", "cls txt", metavar="NAMES")
def command(count: int | None, fields: str | None, sheet: str | None, labels: str, **given: Any) -> None:
    """Print the start of each field, or draw the images with their labels.

    $ shardmr show -c 2 small.tar
    $ shardmr show small.tar --sheet sheet.png
    """
    if sheet is None:
        for sample in streams.limited(streams.read(given), count):
            click.echo("".join(f"{printable(name):<12} {_start(name, value)}\n" for name, value in sample.items()))
        return
    from shardmr.cli import contact_sheets

    draw = {".png": contact_sheets.png, ".html": contact_sheets.html, ".htm": contact_sheets.html}.get(
        os.path.splitext(sheet)[1].lower()
    )
    if draw is None:
        raise UsageError(f"A sheet cannot be saved as {sheet}. End the name in .png or .html.")

    def tiles(sample: dict[str, Any]) -> Iterator[contact_sheets.Tile]:
        wanted = fields.lower().replace(";", " ").split().__contains__ if fields else contact_sheets.can_draw
        images = list(filter(wanted, sample))
        notes = [
            printable(sample[name].decode("utf-8-sig", "replace").strip())
            for name in labels.split()
            if name in sample and not is_meta(name)
        ]
        for name in images:
            yield contact_sheets.Tile.of(
                name, sample[name], [printable(sample["__key__"] + f".{name}" * (len(images) > 1)), *notes]
            )

    found = [
        tile for sample in streams.read(given).take(_ON_A_SHEET if count is None else count) for tile in tiles(sample)
    ]
    if not found:
        raise FieldError(
            f"The samples have no {f'field {fields}' if fields else 'images, audio or video'}. "
            "Without --sheet, show lists their fields."
        )
    Location.of(sheet, given["storage_options"]).write(draw(found))
    click.echo(f"Drew {counted(len(found), 'image')} in {Location.of(sheet)}", err=True)


def _start(name: str, value: Any) -> str:
    if isinstance(value, str):
        return printable(value)
    try:
        if not codecs.is_plain(name) and (found := measure(name, value)):
            ids = f"{codecs.decode(name, value, 'raw', False)[:8].tolist()}... " if "integers" in found.amounts else ""
            return f"{ids}{found} ({size(len(value))})"
    except FieldError as error:
        return str(error)
    is_text = b"\0" not in value[:_SHOWN] and not name.endswith(".gz") and not codecs.is_image(name)
    text = printable(value[: 4 * _SHOWN].decode("utf-8-sig", "backslashreplace")) if is_text else repr(value[:16])
    return text if is_text and len(text) <= _SHOWN else f"{text[:_SHOWN]}... ({size(len(value))})"
