from typing import Any

import click

from shardmr.cli import streams
from shardmr.cli.options import option
from shardmr.common.errors import FieldError, printable
from shardmr.formats import codecs
from shardmr.formats.codecs.media import measure
from shardmr.formats.entries import spread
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
    """Print the start of each field, or draw the samples on a sheet.

    $ shardmr show -c 2 small.tar
    $ shardmr show small.tar --sheet sheet.png
    """
    if sheet is None:
        for sample in streams.limited(streams.read(given), count):
            click.echo(
                "".join(f"{printable(name):<12} {_start(name, value)}\n" for name, value in spread(sample).items())
            )
        return
    from shardmr.viewing import grid, previews

    grid.check_name(sheet)
    wanted, tiles, drawn = fields.lower().replace(";", " ").split() if fields else None, [], 0
    for sample in streams.read(given).take(_ON_A_SHEET if count is None else count):
        # A field that is asked for by name, and has no known extension, is tried as an image.
        chosen = {
            name if _can_draw(name) or codecs.kind_of(name) else f"{name}.png": value
            for name, value in sample.items()
            if wanted is None or name in wanted
        }
        parts = previews.parts_of(sample if wanted is None else chosen, previews.SMALL)
        if media := [part for part in parts if _can_draw(part.field)]:
            parts = [*media, *filter(None, (grid.label_of(sample, name) for name in labels.split()))]
        tiles += [grid.Tile(sample["__key__"], parts)] * bool(parts)
        drawn += len(media)
    if not tiles:
        raise FieldError(
            f"The samples have no field {fields}. Without --sheet, show lists their fields."
            if fields
            else "There are no samples to draw."
        )
    grid.Grid(tiles, "").save(sheet, storage_options=given["storage_options"])
    click.echo(
        f"Drew {counted(drawn, 'image') if drawn else counted(len(tiles), 'sample')} in {Location.of(sheet)}", err=True
    )


def _can_draw(field: str) -> bool:
    return codecs.is_image(field) or codecs.extension(field) in (*codecs.AUDIO_EXTENSIONS, *codecs.VIDEO_EXTENSIONS)


def _start(name: str, value: Any) -> str:
    if is_meta(name):
        return printable(value)
    value = codecs.printed_form(name, value, "")
    try:
        if not codecs.is_plain(name) and (found := measure(name, value)):
            ids = f"{codecs.decode(name, value, 'raw', False)[:8].tolist()}... " if "integers" in found.amounts else ""
            return f"{ids}{found} ({size(len(value))})"
    except FieldError as error:
        return str(error)
    is_text = b"\0" not in value[:_SHOWN] and not name.endswith(".gz") and not codecs.is_image(name)
    text = printable(value[: 4 * _SHOWN].decode("utf-8-sig", "backslashreplace")) if is_text else repr(value[:16])
    return text if is_text and len(text) <= _SHOWN else f"{text[:_SHOWN]}... ({size(len(value))})"
