"""A shard and its record cannot be replaced in one step. So `remove` first notes what both will be, and anyone can finish."""

from collections.abc import Collection, Mapping

from shardmr.formats.tar.writer import digest_of
from shardmr.storage.commits import Commit, load_json, save_json, save_record, scratch_of
from shardmr.storage.location import Location
from shardmr.storage.removals import Cut, folder_of, history_file, history_of

_SUFFIX = ".pending.json"


def save(
    shard: Location, cut: Cut, size: int, commit: Commit | None, blocks: list[int], failed_at: Mapping[int, int] | None
) -> None:
    """Call this just before the new shard is published."""
    data = {
        "cut": cut,
        "size": size,
        "commit": commit and commit.to_json(),
        "blocks": commit and blocks,
        "failed_at": [*(failed_at or {}).items()],
    }
    save_json(folder_of(shard.parent) / f"{shard.name}{_SUFFIX}", data, scratch_of(shard.parent))


def finish(shard: Location, is_published: bool = False) -> None:
    """If the shard is the new one, give it its history and its record."""
    file = folder_of(shard.parent) / f"{shard.name}{_SUFFIX}"
    if (data := load_json(file)) is None:
        return
    cut, stat = Cut(*data["cut"]), shard.stat_or_none()
    if stat and stat.size == data["size"] and (is_published or digest_of(shard.chunks(stat=stat)) == cut.digest):
        earlier = [own for own in history_of(shard) if own.time != cut.time]
        save_json(history_file(shard), {"cuts": [*earlier, cut]}, scratch_of(shard.parent))
        if data["commit"]:
            commit = Commit.from_json(data["commit"])._replace(version=stat.version)
            save_record(shard, commit, data["blocks"], dict(data["failed_at"]), durable=True)
    file.remove()


def finish_all(folder: Location, names: Collection[str]) -> None:
    """`names` are those in its folder of removals."""
    for name in names:
        if name.endswith(_SUFFIX):
            finish(folder / name.removesuffix(_SUFFIX))
