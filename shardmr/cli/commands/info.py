import json
from collections import Counter
from contextlib import closing
from itertools import islice
from typing import Any

import click

from shardmr.cli import options
from shardmr.common.errors import printable
from shardmr.formats.codecs.registry import encode
from shardmr.formats.names import is_meta
from shardmr.monitor.progress import counted, size
from shardmr.storage import index

_LOOKED_AT = 1000


@click.command("info")
@options.reading
@options.as_json
@options.storage_options
def command(as_json: bool, **given: Any) -> None:
    """Count shards, samples and bytes, and list the fields.

    $ shardmr info shards/
    """
    shards = [part.shard for part in options.read(given)._source.parts() if part.shard]
    stored = [shard for shard in shards if not shard.is_once]
    counts = [summary.count for summary in index.summarise(stored)]
    having: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    keys: list[str] = []
    for shard in shards:
        if len(keys) == _LOOKED_AT and not shard.is_once:
            continue
        with closing(shard.samples()) as samples:
            looked = 0
            for sample in islice(samples, _LOOKED_AT - len(keys)):
                looked += 1
                keys.append(sample["__key__"])
                having.update(name for name in sample if not is_meta(name))
                sizes.update(
                    {name: len(encode(name, value, 100, "")) for name, value in sample.items() if not is_meta(name)}
                )
            if shard.is_once:
                counts.append(looked + sum(1 for _ in samples))
    total = sum(shard.stat.size or 0 for shard in stored)
    fields = {name: {"share": count / len(keys), "mean_bytes": sizes[name] / count} for name, count in having.items()}
    if as_json:
        click.echo(
            json.dumps({"shards": len(shards), "samples": sum(counts), "bytes": total, "fields": fields}, indent=2)
        )
        return
    click.echo(
        f"{counted(len(shards), 'shard')}, {counted(sum(counts), 'sample')}{f', {size(total)}' if stored else ''}"
    )
    if len(counts) > 1:
        click.echo(f"Samples a shard: {min(counts):,} to {max(counts):,}")
    if keys:
        click.echo(f"First key: {keys[0]!r}\nFields of the first {counted(len(keys), 'sample')}:")
    for name, field in fields.items():
        click.echo(f"  {printable(name):<12} in {field['share']:>4.0%}, {size(field['mean_bytes'])} on average")
