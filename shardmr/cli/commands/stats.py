import functools
import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import click

import shardmr
from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.common.errors import FieldError, printable
from shardmr.formats.codecs.media import amounts_in_words, measure
from shardmr.formats.codecs.registry import encode, is_image
from shardmr.formats.entries import values_in
from shardmr.formats.names import is_meta
from shardmr.monitor.progress import counted, size
from shardmr.ops import keys
from shardmr.ops.reductions import ChannelSums
from shardmr.run.views.subset import Subset
from shardmr.storage import index
from shardmr.viewing.description import MOST_PATHS, Description, column_names, describe, numbers_in
from shardmr.viewing.numbers import Numbers

_SHOWN_LABELS, _SHOWN_FORMS = 20, 5


@dataclass
class _Totals:
    samples: int = 0
    having: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)
    labels: Counter[Any] = field(default_factory=Counter)
    contents: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """By field, and then "amounts" and a unit, "forms" and a form, or "damaged" and nothing."""
    channels: ChannelSums = field(default_factory=ChannelSums)
    numbers: dict[str, Numbers] = field(default_factory=dict)
    texts: set[str] = field(default_factory=set)
    """The fields that are not always numbers."""

    def add(self, sample: dict[str, Any], label: str, image: str | None, pixels: bool) -> "_Totals":
        self.samples += 1
        stored = {name: encode(name, value, 100, "") for name, value in sample.items() if not is_meta(name)}
        sizes = {name: len(data) for name, data in stored.items()}
        self.having.update(sizes.keys())
        self.bytes.update(sizes)
        for name, value in [(own, value) for own in sizes for value in values_in(sample[own])]:
            try:
                amounts, form = measure(name, encode(name, value, 100, "")) or ({}, "")
            except FieldError:
                self.contents[name, "damaged", ""] += 1
                continue
            self.contents.update({(name, "amounts", unit): amount for unit, amount in amounts.items()})
            self.contents.update([(name, "forms", form)] * bool(form))
        found = numbers_in(sample)
        self.texts |= {name for name in stored.keys() - dict(found).keys() if stored[name].strip()}
        for path, number in found:
            if path != label and (own := self._numbers_at(path)):
                own.add(number)
        if label in sample:
            value = keys.value_of(label, sample)
            value = value if isinstance(value, bytes | int | float | str | None) else stored[label]
            self.labels[value.decode(errors="replace") if isinstance(value, bytes) else value] += 1
        if pixels and (image := image or next(filter(is_image, sizes), None)):
            self.channels = self.channels.with_image(sample, image)
        return self

    def combine(self, other: "_Totals") -> "_Totals":
        self.samples += other.samples
        self.channels += other.channels
        self.texts |= other.texts
        for ours, theirs in ((self.having, other.having), (self.bytes, other.bytes), (self.labels, other.labels)):
            ours.update(theirs)
        self.contents.update(other.contents)
        for path, numbers in other.numbers.items():
            if own := self._numbers_at(path):
                own.absorb(numbers)
        return self

    def _numbers_at(self, path: str) -> Numbers | None:
        if path not in self.numbers and len(self.numbers) < MOST_PATHS:
            self.numbers[path] = Numbers()
        return self.numbers.get(path)

    def contents_of(self, name: str) -> dict[str, Any]:
        def own(wanted: str) -> dict[str, Any]:
            return {
                what: count for (field, kind, what), count in self.contents.items() if (field, kind) == (name, wanted)
            }

        found = {
            **own("amounts"),
            "forms": dict(Counter(own("forms")).most_common()),
            "damaged": own("damaged").get(""),
        }
        return {key: value for key, value in found.items() if value}


@click.command("stats")
@options.reading
@option("-k --key label", "The field to count by.", "cls", metavar="FIELD")
@option("-f --field image", "The image field. [default: each sample's first]", metavar="FIELD")
@option("--pixels/--no-pixels", "Decode the images, for each channel's mean and deviation.", default=True)
@options.as_json
@options.cluster
@options.storage_options
def command(
    label: str, image: str | None, pixels: bool, as_json: bool, client: str | None, quiet: bool, **given: Any
) -> None:
    """Read every sample, and give the fields' sizes and contents, the counts by label, the numbers and the channels.

    Each stored column, each number from a table and each number in a JSON field gets its quantiles and a histogram.

    $ shardmr stats shards/ --json
    """
    step = functools.partial(_Totals.add, label=label, image=image, pixels=pixels)
    totals = (dataset := options.read(given)).reduce(
        _Totals, step, _Totals.combine, client=client, progress=False if quiet else None
    )
    channels = totals.channels.stats() if totals.channels.pixels else None
    labels = dict(sorted(totals.labels.items(), key=lambda item: (isinstance(item[0], str), item[0])))
    numbers = Description({path: own.summary() for path, own in totals.numbers.items() if path not in totals.texts})
    numbers |= {name: own for name, own in _stored_columns(dataset).items() if as_json or own not in numbers.values()}
    if as_json:
        fields = {
            name: {"samples": count, "bytes": totals.bytes[name], **totals.contents_of(name)}
            for name, count in totals.having.items()
        }
        found = {
            "samples": totals.samples,
            "fields": fields,
            "labels": labels,
            "numbers": numbers,
            "channels": channels and asdict(channels),
        }
        click.echo(json.dumps(found, indent=2))
        return
    click.echo(counted(totals.samples, "sample"))
    for name, count in totals.having.items():
        contents = totals.contents_of(name)
        forms, damaged = contents.pop("forms", {}), contents.pop("damaged", 0)
        click.echo(
            f"  {printable(name):<12} {', '.join([f'in {count:,}', size(totals.bytes[name]), *amounts_in_words(contents)])}"
        )
        lines = [f"{samples:,} of {form}" for form, samples in forms.items()]
        lines[_SHOWN_FORMS:] = ["... (--json lists them all)"] * (len(lines) > _SHOWN_FORMS)
        for line in [*lines, *[f"{damaged:,} damaged: `shardmr check --decode` names them"] * bool(damaged)]:
            click.echo(f"  {'':<12} {line}")
    if labels:
        click.echo(
            f"{counted(len(labels), 'label')} in {label}, with {min(labels.values()):,} to {max(labels.values()):,} samples"
        )
        for value in list(labels)[:_SHOWN_LABELS]:
            click.echo(f"  {printable(value):<12} {labels[value]:,}")
        if len(labels) > _SHOWN_LABELS:
            click.echo("  ... (--json lists them all)")
    if numbers:
        click.echo(repr(numbers))
    if channels:
        click.echo(f"Channels of {counted(channels.images, 'image')}")
        for name, values in (("mean", channels.mean), ("std", channels.std)):
            click.echo(f"  {name:<12} {'  '.join(f'{value:.6f}' for value in values)}")


def _stored_columns(dataset: shardmr.Dataset) -> Description:
    """Those that the shards' job wrote, if all the shards have them."""
    source = dataset._source
    shards = [part.shard for part in source.finished_parts() if part.shard] if source.can_reread() else []
    if not shards or not all(index.find_commits(shards)):
        return Description()
    selector = Subset(source).selector(source.finished_parts())
    names = selector.each(range(len(shards)), lambda rows: rows.names() if rows.among else None)
    return describe(
        selector, [name for name in column_names(selector) if all(own is None or name in own for own in names)]
    )
