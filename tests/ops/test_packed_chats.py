"""Rows of whole samples that keep their images and stay within several limits."""

import io
import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import INLINE, cli, encoded, photo

import shardmr as smr

JOB, HERE = {**INLINE, "pool": 0}, {"workers": 0, "format": "numpy"}
PACK = {"pad": {"labels.npy": -100}, "keep": "*.png json", "limits": {"json.images": 4}, "positions": True}
RUNNERS = "loop", "job", "loader", "stream"


def picture(number, at):
    return encoded(Image.new("RGB", (6, 4), (number, at, 7)), "PNG")


def chat(number, length, images):
    """Item i of chat n is 1000 * (n + 1) + i, and its image j has the colour (n, j, 7)."""
    ids = 1000 * (number + 1) + np.arange(length, dtype=np.int32)
    pictures = {f"{at}.png": picture(number % 256, at) for at in range(images)}
    return {"__key__": f"c{number}", "ids.npy": ids, "labels.npy": -ids, "json": {"images": images}, **pictures}


def chats(sizes, folder=None, per_shard=9):
    dataset = smr.from_items([chat(number, *size) for number, size in enumerate(sizes)], samples_per_shard=per_shard)
    return dataset.write(folder, **JOB).dataset if folder else dataset


def unbatched(batches):
    return [row for batch in batches for row in batch]


def rows_by(runner, packed, folder, **options):
    if runner == "loop":
        return list(packed)
    if runner == "job":
        return list(packed.write(folder / "rows", **JOB).dataset.decode(only="npy"))
    if runner == "loader":
        return unbatched(packed.loader(3, drop_last=False, collate=list, **{**HERE, **options}))
    return unbatched(packed.stream(3, steps=12, lanes=2, collate=list, **{**HERE, **options}))


def check_row(row, sizes, length, most_images=4):
    numbers = [int(key[1:]) for key in row["__keys__"]]
    lengths = [min(sizes[number][0], length) for number in numbers]
    padding = length - sum(lengths)
    ids = [1000 * (number + 1) + at for number, size in zip(numbers, lengths, strict=True) for at in range(size)]
    assert row["ids.npy"].tolist() == ids + [0] * padding
    assert row["labels.npy"].tolist() == [-own for own in ids] + [-100] * padding
    assert row["positions.npy"].tolist() == [own % 1000 for own in ids] + [0] * padding
    assert row["segments.npy"].tolist() == [*np.repeat(range(1, len(numbers) + 1), lengths), *[0] * padding]
    assert padding >= 0 and sum(sizes[number][1] for number in numbers) <= most_images
    for at in range(most_images):
        wanted = [picture(number % 256, at) if at < sizes[number][1] else None for number in numbers]
        assert row.get(f"{at}.png", [None] * len(numbers)) == wanted
    return numbers


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 45), st.integers(0, 5)), max_size=30), st.sampled_from(["cut", "skip"]))
def test_each_runner_gives_whole_samples_within_both_limits(tmp_path_factory, sizes, too_long):
    folder, sizes = tmp_path_factory.mktemp("chats"), [(3, 1), (5, 2), *sizes]
    sizes = [(length, min(images, 4)) for length, images in sizes] if too_long == "cut" else sizes
    fitting = [n for n, (length, images) in enumerate(sizes) if too_long == "cut" or (length <= 40 and images <= 4)]
    packed = chats(sizes, folder / "in").pack_sequences("ids.npy labels.npy", 40, too_long=too_long, **PACK)
    for runner in RUNNERS:
        found = [number for row in rows_by(runner, packed, folder) for number in check_row(row, sizes, 40)]
        assert set(found) <= set(fitting) if runner == "stream" else sorted(found) == fitting


def drawn_sizes(count):
    rng = np.random.default_rng(0)
    images = rng.choice([0, 1, 2, 3], count, p=[0.3, 0.5, 0.15, 0.05])
    return [*zip((rng.lognormal(3.5, 0.8, count).clip(1, 250) + 20 * images).astype(int), images, strict=True)]


@pytest.mark.parametrize(("runner", "least"), [("loop", 0.98), ("loader", 0.98), ("stream", 0.97)])
def test_rows_are_full(runner, least, tmp_path):
    sizes = drawn_sizes(1500)
    packed = chats(sizes, per_shard=1500).pack_sequences("ids.npy", 512, limits={"*.png": 9})
    rows = rows_by(runner, packed, tmp_path)
    assert np.mean([row["segments.npy"] > 0 for row in rows]) > least
    assert max(sum(sizes[int(key[1:])][1] for key in row["__keys__"]) for row in rows) == 9


@pytest.mark.parametrize("kind", ["loader", "stream"])
def test_rows_resume_exactly_on_other_ranks(kind, tmp_path):
    packed = chats(drawn_sizes(400), tmp_path, 50).pack_sequences("ids.npy labels.npy", 512, **PACK)
    packed = packed.map(smr.image.RandomCrop(3, field="*.png"))

    def feed(size, **ranks):
        return getattr(packed, kind)(size, collate=list, **({"lanes": 4} if kind == "stream" else {}), **HERE, **ranks)

    def steps(own, count):
        return [sorted(repr(row) for row in batch) for batch in islice(own, count)]

    wanted, first = steps(feed(4), 12), feed(4)
    assert steps(first, 5) == wanted[:5]
    later = [feed(2, rank=rank, world_size=2) for rank in range(2)]
    for own in later:
        own.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [sorted(a + b) for a, b in zip(*(steps(own, 7) for own in later), strict=True)] == wanted[5:]


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("is_before", [True, False])
def test_image_ops_take_any_number_of_images_with_their_own_draws(runner, is_before, tmp_path):
    jpg = encoded(photo(40, 40))
    items = [{"ids.npy": np.arange(4), **{f"{at}.jpg": jpg for at in range(number % 4)}} for number in range(16)]
    dataset = smr.from_items(items)
    crop, resize = smr.image.RandomResizedCrop(12, field="*.jpg"), smr.image.Resize(8, field="*.jpg")
    dataset = dataset.map(crop).map(resize) if is_before else dataset
    dataset = dataset.pack_sequences("ids.npy", 16, keep="*.jpg")
    rows = rows_by(runner, dataset if is_before else dataset.map(crop).map(resize), tmp_path)
    for row in smr.from_items(rows).decode() if runner == "job" else rows:
        images = [own for at in range(3) for own in row.get(f"{at}.jpg", ()) if own is not None]
        assert len(images) == sum(int(key) % 4 for key in row["__keys__"])
        assert {own.shape for own in images} <= {(8, 8, 3)} and len({own.tobytes() for own in images}) == len(images)


def test_masks_move_with_the_images_of_a_row():
    mask = np.arange(64, dtype=np.uint8).reshape(8, 8)
    items = [
        {"ids.npy": np.arange(2), **({"png": np.dstack([mask] * 3), "mask.npy": mask} if n else {})} for n in range(3)
    ]
    rows = smr.from_items(items).pack_sequences("ids.npy", 8, keep="png mask.npy")
    (row,) = rows.map(smr.image.RandomCrop(3, masks="mask.npy")).map(smr.image.RandomHorizontalFlip(1))
    assert row["png"][0] is row["mask.npy"][0] is None and row["mask.npy"][1].tolist() != row["mask.npy"][2].tolist()
    assert all((row["png"][at][..., 0] == row["mask.npy"][at]).all() for at in (1, 2))
    with pytest.raises(smr.ShardmrError, match=r'which of 0.png, 1.png "mask.npy" belongs to'):
        list(
            smr.from_items([{**chat(0, 1, 2), "mask.npy": mask}]).map(
                smr.image.Resize(2, field="*.png", masks="mask.npy")
            )
        )


def test_stored_rows_read_back_the_same_by_every_way(tmp_path):
    extra = [{"txt": "é", "score": 0.5, "cls": 3, "emb.npy": np.ones(2, "f2"), "json.gz": {"a": None}}, {}, {"txt": ""}]
    items = [{**chat(number, 2, number), **own} for number, own in enumerate(extra)]
    packed = smr.from_items(items).pack_sequences("ids.npy", 8, keep="*")
    wanted = [
        repr(sorted((name, value) for name, value in row.items() if name != "__url__")) for row in packed.decode()
    ]
    stored = packed.write(tmp_path / "a", **JOB).dataset
    cli("reshard", tmp_path / "a", "-o", tmp_path / "c", "--samples", 5, "--client", "inline")
    ways = [
        stored, packed.decode().write(tmp_path / "b", **JOB).dataset, smr.read(tmp_path / "c"), packed.cache(tmp_path / "d"),
        stored.shuffle_all().select([name for name in next(iter(stored)) if name[0] != "_"]),
        stored.shell("true"),
    ]  # fmt: skip
    for dataset in ways:
        assert [repr(sorted((n, v) for n, v in row.items() if n != "__url__")) for row in dataset.decode()] == wanted
    ((batch),) = stored.decode().loader(1, workers=1)
    assert (batch["__keys__"], batch["txt"], batch["score"]) == (
        [["c0", "c1", "c2"]],
        [["é", None, ""]],
        [[0.5, None, None]],
    )
    packed.write_table(tmp_path / "t", **JOB)
    (row,) = smr.from_table(tmp_path / "t")
    assert (row["__keys__"], row["txt"], row["1.png"]) == (
        ["c0", "c1", "c2"],
        ["é", None, ""],
        [None, None, picture(2, 1)],
    )


def test_a_batch_has_a_list_for_each_row_whichever_fields_its_samples_have():
    packed = chats([(4, 0), (4, 2), (4, 1)]).pack_sequences("ids.npy", 4, keep="*.png")
    (batch,) = packed.loader(3, shuffle=False, workers=0)
    assert batch["1.png"] == [[None], [picture(1, 1)], [None]] and batch["ids.npy"].shape == (3, 4)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_limit_may_name_a_column(runner, tmp_path):
    dataset = chats([(1, 0)] * 30, tmp_path / "in").with_columns(
        cost=lambda sample: int(sample["__key__"][1:]) % 3 / 10
    )
    rows = rows_by(runner, dataset.pack_sequences("ids.npy", 64, keep="cost", limits={"cost": 0.3}), tmp_path)
    assert all(row["cost"] == [int(key[1:]) % 3 / 10 for key in row["__keys__"]] for row in rows)
    assert {round(sum(row["cost"]), 6) for row in rows[:8]} == {0.3}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("odd", "options", "message"),
    [
        (chat(3, 41, 0), {}, r'"c3".*"ids.npy" has 41 items.*too_long="skip" or "cut"'),
        (
            chat(3, 2, 5),
            {"too_long": "cut"},
            r'"c3".*"json.images" is 5, and the limit for a row is 4.*too_long="skip"',
        ),
        ({**chat(3, 2, 0), "labels.npy": np.arange(3)}, {}, r'"c3".*ids.npy has 2, labels.npy has 3'),
        ({**chat(3, 2, 1), "json": {}}, {}, r'"c3".*has "0.png" and no "json.images"'),
        ({**chat(3, 2, 1), "json": {"images": "many"}}, {}, r'"c3".*needs a number'),
        (chat(3, 2, 0), {"keep": "*.jpeg"}, r'"\*.jpeg" matches no field in any sample'),
        (chat(3, 2, 0), {"keep": "png"}, r'"png" matches no field in any sample'),
        (chat(3, 2, 0), {"limits": {"*.jpg": 2}}, r'"\*.jpg" matches no field in any sample'),
    ],
)
def test_bad_input_is_named(runner, odd, options, message, tmp_path):
    dataset = smr.from_items([chat(0, 3, 1), chat(1, 3, 0), odd]).write(tmp_path / "in", **JOB).dataset
    with pytest.raises(smr.ShardmrError, match=message):
        rows_by(runner, dataset.pack_sequences("ids.npy labels.npy", 40, **{**PACK, **options}), tmp_path)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_pattern_must_match_somewhere_but_one_late_sample_is_enough(runner, tmp_path):
    dataset = chats([(3, 0)] * 150 + [(3, 1)], tmp_path / "in", 100).pack_sequences("ids.npy", 30, keep="*.png")
    assert rows_by(runner, dataset.map(smr.image.Resize(2, field="*.png")), tmp_path / "a")
    with pytest.raises(smr.ShardmrError, match=r'"\*.jpg" matches no field'):
        rows_by(runner, chats([(3, 1)] * 9).map(smr.image.Resize(2, field="*.jpg")), tmp_path / "b")
    assert list(dataset.split(2)[0]) and list(dataset.take(1))


@pytest.mark.parametrize(("runner", "on_error"), [("loader", "replace"), ("stream", "skip")])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_image_costs_a_row_only_its_own_sample(runner, on_error, workers, tmp_path):
    sizes = [(20, 1) if number == 7 else (5, 1) for number in range(40)]
    items = [{**chat(n, *size), **({"0.png": b"broken"} if n in (3, 7) else {})} for n, size in enumerate(sizes)]
    dataset = smr.from_items(items).write(tmp_path, **JOB).dataset.pack_sequences("ids.npy labels.npy", 20, **PACK)
    dataset = dataset.map(lambda row: [own and Image.open(io.BytesIO(own)) for own in row["0.png"]] and row)
    options = {"steps": 6, "lanes": 1} if runner == "stream" else {"drop_last": False}
    feed = getattr(dataset, runner)(4, collate=list, on_error=on_error, workers=workers, **options)
    found = Counter(number for row in unbatched(feed) for number in check_row(row, sizes, 20))
    assert set(found) == set(range(40)) - {3, 7} and sorted(own.key for own in feed.failures) == ["c3", "c7"]
    assert all(own.url.endswith(".tar") for own in feed.failures)
    with pytest.raises(smr.ShardmrError, match=r'failed on sample "c[37]" of \S+tar'):
        list(getattr(dataset, runner)(4, collate=list, workers=workers, **options))


def test_an_error_in_a_row_names_its_sample(tmp_path):
    dataset = smr.from_items([chat(0, 2, 1), {**chat(1, 2, 1), "0.png": b"broken"}]).write(tmp_path, **JOB).dataset
    rows = dataset.pack_sequences("ids.npy", 8, keep="*.png")
    for broken in (rows.decode(), rows.map(smr.image.Resize(2))):
        with pytest.raises(smr.ShardmrError, match=r'sample "c1" of \S+tar: Field "0.png"'):
            list(broken)


def test_cutting_keeps_the_end_mark_and_skipping_is_counted(tmp_path):
    (row,) = chats([(9, 0)]).pack_sequences("ids.npy", 4, eos=2, too_long="cut")
    report = chats([(9, 0), (3, 0)]).pack_sequences("ids.npy", 4, too_long="skip").write(tmp_path, **JOB)
    assert row["ids.npy"].tolist() == [1000, 1001, 1002, 2] and report.filtered_by == {"too_long": 1}


@pytest.mark.parametrize(
    "options",
    [
        {"split": True, "limits": {"a": 1}},
        {"limits": {"a": 0}},
        {"limits": ["a"]},
        {"too_long": "drop"},
        {"keep": "ids.npy"},
    ],
)
def test_arguments_that_cannot_work_are_refused(options):
    with pytest.raises(smr.ShardmrError, match=r"limits=|too_long=|keep="):
        chats([(1, 0)]).pack_sequences("ids.npy", 4, **options)


@given(st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), min_size=1, max_size=4))
def test_cumulative_lengths_cover_every_item(rows):
    segments = [[*np.repeat(range(1, len(row) + 1), row), *[0] * (12 - sum(row))] for row in rows]
    wanted = np.cumsum([0, *(size for row in rows for size in (*row, 12 - sum(row)) if size)]).tolist()
    array, tensor = smr.cumulative_lengths(np.array(segments)), smr.cumulative_lengths(torch.tensor(segments))
    assert (array.tolist(), tensor.tolist(), array.dtype, tensor.dtype) == (wanted, wanted, np.int32, torch.int32)


def test_a_table_gives_each_chat_any_number_of_images(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(name.encode())
    cells = [{}, {"image": None}, {"image": ""}, {"image": []}, {"image": "b"}, {"image": ["b", "a"]}]
    (tmp_path / "chats.json").write_text(json.dumps([{"id": 1, **own} for own in cells]))
    found = smr.from_table(tmp_path / "chats.json", files={"*.jpg": "image"})
    images = [{name: sample[name] for name in sample if name.endswith("jpg")} for sample in found]
    assert images == [{}, {}, {}, {}, {"0.jpg": b"b"}, {"0.jpg": b"b", "1.jpg": b"a"}]
    with pytest.raises(smr.ShardmrError, match='no column "images"'):
        list(smr.from_table(tmp_path / "chats.json", files={"*.jpg": "images"}))


def test_a_tables_paths_may_start_at_a_root(tmp_path):
    for name in ("tables/own.jpg", "images/own.jpg", "images/coco/a.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "tables/a.jsonl").write_text('{"image": ["coco/a.jpg", "own.jpg"]}')
    (row,) = smr.from_table(tmp_path / "tables/a.jsonl", files={"*.jpg": "image"}, root=tmp_path / "images").select(
        "*.jpg"
    )
    assert (row["0.jpg"], row["1.jpg"]) == (b"images/coco/a.jpg", b"tables/own.jpg")


def chats_and_text():
    text = smr.from_items([{"ids.npy": np.full(9, 7), "labels.npy": np.full(9, 7)}] * 200)
    return [own.pack_sequences("ids.npy labels.npy", 64, **PACK) for own in (chats([(6, 2)] * 600), text)]


@pytest.mark.parametrize("kind", ["loader", "stream"])
def test_weights_are_shares_of_tokens_where_images_fill_the_rows(kind):
    options = {"steps": 100, "lanes": 1} if kind == "stream" else {}
    feed = getattr(smr.mix(chats_and_text(), [0.8, 0.2]), kind)(4, **options, **HERE)
    ids = np.concatenate([batch["ids.npy"] for batch in feed])
    assert (ids == 7).sum() / (ids > 0).sum() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("runner", ["loop", "loader", "stream"])
def test_the_text_of_a_mix_needs_no_images(runner, tmp_path):
    pictures, text = chats_and_text()
    for mixed in (smr.mix([pictures, text], [0, 1]), smr.mix([pictures.map(smr.image.Resize(2, field="*.png")), text])):
        assert rows_by(runner, mixed, tmp_path)


def test_sizes_that_change_and_images_that_are_not_kept_are_refused():
    calls = []
    changing = chats([(2, 1)] * 8).map(
        lambda own: calls.append(0) or {**own, **({"1.png": b""} if len(calls) > 8 else {})}
    )
    with pytest.raises(smr.ShardmrError, match="has another size than when it was measured"):
        list(changing.pack_sequences("ids.npy", 64, limits={"*.png": 4}).loader(1, **HERE))
    with pytest.raises(smr.ShardmrError, match=r'would find no image.*keep="\*.png"'):
        changing.pack_sequences("ids.npy", 64, limits={"*.png": 4}).map(smr.image.Resize(2, field="*.png"))


def test_device_ops_take_all_the_images_of_a_batch():
    def collate(rows):
        return np.array([own for row in rows for own in row["0.png"] if own is not None], np.uint8).reshape(-1, 6, 6, 3)

    rows = chats([(2, 1)] * 3 + [(6, 0)]).pack_sequences("ids.npy", 6, keep="0.png").map(smr.image.Resize((6, 6)))
    ops = [smr.device.RandomCrop(2), smr.device.RandomHorizontalFlip(), smr.device.Normalize((0, 0, 0), (1 / 255,) * 3)]
    batches = sorted(rows.loader(1, shuffle=False, collate=collate, on_device=ops, workers=0), key=len)
    assert [own.shape for own in batches] == [(0, 3, 2, 2), (3, 3, 2, 2)] and batches[1][
        :, 0, 0, 0
    ].round().tolist() == [0, 1, 2]


def test_stored_rows_can_be_looked_at(tmp_path):
    rows = (
        chats([(2, 1), (2, 0), (2, 2)])
        .pack_sequences("ids.npy labels.npy", 8, **PACK)
        .write(tmp_path / "a", **JOB)
        .dataset
    )
    stats = json.loads(cli("stats", tmp_path / "a", "--json", "--client", "inline", "--field", "*.png").stdout)
    assert stats["channels"]["images"] == rows.channel_stats("*.png", **INLINE).images == 3
    assert json.loads(cli("info", tmp_path / "a", "--json").stdout)["fields"]["0.png"]["mean_bytes"] > 2 * len(
        picture(0, 0)
    )
    assert "c2.1.png" in cli("show", tmp_path / "a").stdout
    rows.show().save(tmp_path / "rows.html")
    assert (tmp_path / "rows.html").read_text().count("<img") == 3
