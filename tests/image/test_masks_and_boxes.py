import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import INLINE, cli, encoded, photo

import shardmr as smr
from shardmr import device
from shardmr.image import CenterCrop, RandomCrop, RandomHorizontalFlip, RandomResizedCrop, Resize, Views

PIXELS = photo(20, 30)
CLASSES = np.array([0, 1, 2, 255], np.uint8)[PIXELS[..., 0] // 64]
DEPTH = PIXELS[..., 1].astype(np.uint16) * 251
PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0] + [0] * 756 + [224, 224, 192]


def palette_png():
    (image := Image.fromarray(CLASSES)).putpalette(PALETTE)
    return encoded(image, "PNG")


def segmented(count=1):
    return smr.from_items(
        [{"jpg": encoded(PIXELS), "seg.png": palette_png(), "depth.png": encoded(DEPTH, "PNG")}] * count
    )


def nearest(array, size):
    return np.array(Image.fromarray(array.astype("i4")).resize(size[::-1], Image.NEAREST))


@pytest.mark.parametrize("decoder", [None, "raw", "rgb8", "pil", "torch"])
def test_masks_keep_their_values_dtype_and_palette(decoder, tmp_path):
    dataset, op = segmented(), Resize((13, 47), masks="seg.png depth.png")
    for number, moved in enumerate(
        [dataset.map(op).decode(decoder), dataset.decode(decoder).map(op)] if decoder else [dataset.map(op)]
    ):
        (sample,), (stored,) = moved, moved.write(tmp_path / str(number), **INLINE).dataset
        written = {name: Image.open(io.BytesIO(stored[name])) for name in ("seg.png", "depth.png")}
        assert written["seg.png"].getpalette() == PALETTE
        for name, whole in (("seg.png", CLASSES), ("depth.png", DEPTH)):
            for found in map(np.asarray, (sample[name], written[name])):
                assert found.dtype == whole.dtype and np.array_equal(found, nearest(whole, (13, 47)))


def test_a_palette_image_beside_another_is_a_mask_and_alone_is_a_picture():
    (sample,) = segmented().map(Resize((9, 9), field="jpg seg.png")).decode()
    assert np.array_equal(sample["seg.png"], nearest(CLASSES, (9, 9)))
    assert Resize(9)(palette_png()).shape == (9, 13, 3)


OPS = st.sampled_from(
    [
        lambda **k: Resize((11, 41), "nearest", **k),
        lambda **k: CenterCrop((24, 9), **k),
        lambda **k: RandomCrop(12, padding=3, **k),
        lambda **k: RandomResizedCrop(16, interpolation="nearest", **k),
        RandomHorizontalFlip,
    ]
)


@given(OPS, st.integers(0, 99), st.integers(0, 15), st.integers(0, 25))
def test_masks_and_boxes_stay_on_what_they_mark(make, seed, top, left):
    mask = np.zeros((20, 30), np.int64)
    mask[top : top + 5, left : left + 5] = 1000
    sample = {
        "png": (mask > 0).astype("u1"),
        "m": mask,
        "stack": torch.tensor(mask)[None],
        "b": [[left, top, left + 5, top + 5]] * 2,
    }
    dataset = smr.from_items([sample] * (seed % 4 + 1)).map(make(field="png", masks="m stack", boxes="b"))
    *_, moved = dataset
    assert np.array_equal(moved["m"], moved["png"][..., 0].astype(int) * 1000) and np.array_equal(
        moved["stack"][0], moved["m"]
    )
    assert moved["b"].shape == (2, 4)
    x0, y0, x1, y1 = moved["b"][0]
    rows, columns = np.indices(moved["m"].shape) + 0.5
    surely_in = (x0 + 0.01 < columns) & (columns < x1 - 0.01) & (y0 + 0.01 < rows) & (rows < y1 - 0.01)
    maybe_in = (x0 - 0.01 < columns) & (columns < x1 + 0.01) & (y0 - 0.01 < rows) & (rows < y1 + 0.01)
    assert moved["m"][surely_in].all() and not moved["m"][~maybe_in].any()


def test_boxes_are_decoded_clipped_and_never_dropped(tmp_path):
    items = smr.from_items([{"png": PIXELS, "json": boxes} for boxes in ([[0, 0, 4, 4], [12, 2, 30, 9]], [])])
    stored = items.write(tmp_path / "in", **INLINE).dataset
    cut = stored.map(CenterCrop(10, boxes="json")).write(tmp_path / "out", **INLINE).dataset
    assert [sample["json"] for sample in cut.decode()] == [[[0, 0, 0, 0], [2, 0, 10, 4]], []]


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4", "?"])
def test_cuts_and_flips_keep_any_dtype(dtype):
    array = DEPTH.astype(dtype)
    assert np.array_equal(CenterCrop(10)(array)[..., 0], array[5:15, 10:20])
    assert RandomHorizontalFlip(1)(array).dtype == dtype
    assert np.array_equal(RandomHorizontalFlip(1)({"png": encoded(DEPTH, "PNG")})["png"][..., 0], DEPTH[:, ::-1])


def test_padding_fills_masks_as_asked():
    assert CenterCrop(22, masks="m", mask_fill=255)({"png": PIXELS, "m": CLASSES * 0})["m"][:, 0].tolist() == [
        255,
        *[0] * 20,
        255,
    ]


@pytest.mark.parametrize(
    ("op", "size"),
    [
        (Resize(40, max_size=45), (30, 45)),
        (Resize(10, max_size=45), (10, 15)),
        (Resize(40, upscale=False), (20, 30)),
        (Resize(40, max_size=15, upscale=False), (10, 15)),
        (Resize((10, 90), upscale=False), (10, 30)),
    ],
)
def test_resize_has_bounds(op, size):
    assert op(PIXELS).shape[:2] == size and op(PIXELS.transpose(1, 0, 2)).shape[:2] in (size[::-1], (10, 20))


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda: Resize(4, masks="m")({"png": PIXELS, "m": CLASSES[:9]}), r'"m".*\(9, 30\).*\(20, 30\)'),
        (lambda: Resize(4, boxes="b")({"png": PIXELS, "b": [1, 2, 3]}), r'"b".*\(n, 4\)'),
        (lambda: Resize(4, masks="m")({"png": PIXELS}), 'no field "m"'),
        (lambda: list(segmented().decode().rename(m="seg.png").map(Resize(4, field="jpg", masks="m"))), "only="),
        (lambda: Resize((4, 4), max_size=9), "one number"),
        (lambda: Views(2, abs), "shardmr.image"),
    ],
)
def test_what_cannot_follow_its_image_is_refused(run, words):
    with pytest.raises(smr.ShardmrError, match=words):
        run()


def test_views_have_their_own_draws_that_repeat_and_their_own_masks():
    views = Views(2, RandomCrop(8), RandomHorizontalFlip(), masks="m.npy")
    dataset = (
        smr.from_items([{"png": PIXELS, "m.npy": PIXELS[..., 0]}] * 4).map(views).map(CenterCrop(6, masks="m.npy"))
    )
    (batch,), (again,) = (dataset.decode("torchrgb8").loader(4, workers=0) for _ in range(2))
    (first, second), masks = batch["png"], batch["m.npy"]
    assert first.shape == (4, 3, 6, 6) and not torch.equal(first, second) and torch.equal(second, again["png"][1])
    assert torch.equal(first[:, 0], masks[0]) and torch.equal(second[:, 0], masks[1])


def on_device(dataset, **options):
    ops = [device.RandomCrop(16, 2), device.RandomHorizontalFlip(), device.CenterCrop(12), device.Normalize(0, 1 / 255)]
    return next(iter(dataset.loader(16, workers=0, on_device=ops, **options)))


def test_on_the_device_masks_and_boxes_follow_and_views_differ():
    mask = np.zeros((20, 30), np.uint16)
    mask[8:11, 14:16] = 200
    sample = {"png": np.dstack([mask] * 3).astype("u1"), "m.npy": mask, "b.npy": np.array([[14.0, 8, 16, 11]])}
    dataset = smr.from_items([sample] * 16).map(Views(2, RandomHorizontalFlip(0), masks="m.npy", boxes="b.npy"))
    views, masks, boxes = on_device(dataset.map(lambda s: (s["png"], s["m.npy"], s["b.npy"])))
    assert not torch.equal(*views) and masks[0].dtype == torch.uint16
    for images, own, corners in zip(views, masks, boxes, strict=True):
        assert torch.equal(images[:, 0].round(), own.float())
        for one, ((x0, y0, x1, y1),) in zip(own.int(), corners.int().tolist(), strict=True):
            assert one[y0:y1, x0:x1].sum() == one.sum() == 200 * (y1 - y0) * (x1 - x0)


def test_on_the_device_a_mask_that_no_op_named_follows_or_is_an_error():
    stored = smr.from_items([{"png": encoded(np.dstack([CLASSES] * 3), "PNG"), "seg.png": palette_png()}] * 16).decode(
        "raw"
    )
    for dataset in (stored.to_tuple("png seg.png"), stored.map(lambda s: (s["png"], s["seg.png"].astype("i8")))):
        images, masks = on_device(dataset)
        assert torch.equal(images[:, 0].round(), masks.float().reshape(16, 12, 12))
    arrays = smr.from_items([{"png": PIXELS, "m.npy": PIXELS[..., 0]}] * 16)
    batch = on_device(arrays, masks="m.npy")
    assert torch.equal(batch["png"][:, 0].round(), batch["m.npy"].float())
    assert on_device(arrays, masks=[])["m.npy"].shape == (16, 20, 30)
    with pytest.raises(smr.ShardmrError, match=r'"m.npy" has the size.*masks='):
        on_device(arrays)
    with pytest.raises(smr.ShardmrError, match=r'"boxes.npy" looks like boxes'):
        on_device(smr.from_items([{"png": PIXELS, "boxes.npy": np.ones((2, 4))}] * 16))
    with pytest.raises(smr.ShardmrError, match="changes the images' size"):
        next(iter(arrays.loader(16, workers=0, masks="m.npy", on_device=[lambda images: images[..., ::2]])))


def test_masks_stay_masks_through_a_later_op_and_a_write(tmp_path):
    mask = Image.fromarray(np.tile(np.array([0, 0, 0, 7], "u1"), (4, 1)))
    mask.putpalette([n * 37 % 256 for n in range(768)])
    sample = {"jpg": photo(4, 4), "seg.png": encoded(mask, "PNG"), "boxes.npy": np.array([[3.0, 0, 4, 4]])}
    resized = smr.from_items([sample]).map(Resize(4, masks="seg.png", boxes="boxes.npy"))
    stored = resized.map(RandomHorizontalFlip(1.0)).write(tmp_path, client="inline", pool=0).dataset.decode()
    for dataset, name in ((stored, "seg.png"), (stored.to_tuple("jpg seg.png"), 1)):
        (batch,) = dataset.loader(1, workers=0, format="numpy", masks=name)
        assert batch[name].tolist() == [[[7, 0, 0, 0]] * 4]
    assert next(iter(stored))["boxes.npy"].tolist() == [[0, 0, 1, 4]]


def marked_sample():
    mask = np.zeros((8, 8), np.uint8)
    mask[:, :2] = 1
    image = encoded(np.dstack([mask * 200] * 3), "PNG")
    return {"png": image, "seg.png": encoded(mask, "PNG"), "boxes.npy": np.array([[0.0, 0, 2, 8]])}


NAMING = CenterCrop(8, field="png", masks="seg.png", boxes="boxes.npy")
FLIP = RandomHorizontalFlip(1.0, field="png")
FLIPPED = {
    "a map": lambda data: data.map(NAMING).map(dict).map(FLIP),
    "no field": lambda data: data.map(NAMING).map(dict).map(RandomHorizontalFlip(1.0)),
    "a field on one op only": lambda data: data.map(NAMING).map(RandomHorizontalFlip(1.0)),
    "new arrays": lambda data: data.map(NAMING).map(lambda s: {n: s[n] + 0 for n in s if "_" not in n}).map(FLIP),
    "a rename": lambda data: data.map(NAMING).rename(m="seg.png", b="boxes.npy").map(FLIP),
    "new names": lambda data: (
        data.map(NAMING)
        .map(lambda s: {"i": s["png"], "m": s["seg.png"].astype("i8"), "b": s["boxes.npy"] * 1})
        .map(RandomHorizontalFlip(1.0, field="i"))
    ),
    "batches": lambda data: data.map(NAMING).map_batches(dict, 2).map(FLIP),
    "an op between": lambda data: data.map(NAMING).map(dict).map(CenterCrop(8, field="png")).map(dict).map(FLIP),
    "views": lambda data: data.map(NAMING).map(Views(1, FLIP)).map(lambda s: {n: s[n][0] for n in s if "_" not in n}),
    "only the later op names them": lambda data: data.map(FLIP).map(NAMING),
}


@pytest.mark.parametrize("case", FLIPPED)
def test_masks_and_boxes_follow_their_image_whatever_lies_between(case):
    (sample,) = FLIPPED[case](smr.from_items([marked_sample()]))
    image, mask, boxes = (value for name, value in sample.items() if name != "__key__")
    assert (image[0, :, 0] // 200).tolist() == mask[0].tolist() == [0] * 6 + [1] * 2
    assert boxes.tolist() == [[6, 0, 8, 8]]


def test_image_ops_move_what_only_the_loader_names():
    data = smr.from_items([marked_sample()]).map(FLIP).decode()
    (batch,) = data.loader(1, workers=0, format="numpy", masks="seg.png", boxes="boxes.npy")
    assert (batch["seg.png"][0, 0].tolist(), batch["boxes.npy"].tolist()) == ([0] * 6 + [1] * 2, [[[6, 0, 8, 8]]])


def test_masks_stay_only_if_asked_and_cannot_be_left_behind_in_a_dict():
    named = smr.from_items([{**marked_sample(), "other.png": marked_sample()["png"]}]).map(NAMING).map(dict)
    for flip in (RandomHorizontalFlip(1.0, field="png", masks=[]), RandomHorizontalFlip(1.0, field="other.png")):
        assert next(iter(named.map(flip)))["seg.png"][0].tolist() == [1] * 2 + [0] * 6
    assert next(iter(named.select("png").map(FLIP)))["png"][0, -1, 0] == 200
    with pytest.raises(smr.ShardmrError, match='boxes inside "target" would not move'):
        list(named.map(lambda s: {"png": s["png"], "target": {"boxes": s["boxes.npy"]}}).map(FLIP))


def annotated(folder, mode):
    mask = Image.fromarray(np.eye(8, dtype=np.uint8) * 3).convert(mode)
    if mode == "P":
        mask.putpalette([0, 0, 0] * 3 + [200, 10, 0])
    sample = {"jpg": photo(8, 8), "seg.png": encoded(mask, "PNG"), "boxes.npy": np.array([[0.0, 0, 8, 4]])}
    return smr.from_items([sample]).write(folder / "in", **INLINE).dataset, sample["seg.png"]


@pytest.mark.parametrize("mode", ["P", "L"])
@pytest.mark.parametrize("kind", ["rgb8", "pil", "torchrgb"])
def test_a_mask_that_only_passes_through_decode_keeps_its_classes(kind, mode, tmp_path):
    dataset, stored = annotated(tmp_path, mode)
    assert [own["seg.png"] for own in dataset.decode(kind).map(dict).write(tmp_path / "out", **INLINE).dataset] == [
        stored
    ]


def test_a_palette_mask_that_was_changed_as_colours_is_refused(tmp_path):
    def paint(sample):
        sample["seg.png"][0] = 7
        return sample

    with pytest.raises(smr.ShardmrError, match=r'decode\("raw"\)'):
        annotated(tmp_path, "P")[0].decode().map(paint).write(tmp_path / "out", **INLINE)


def test_the_resize_command_moves_masks_and_boxes_or_refuses(tmp_path):
    annotated(tmp_path, "P")
    words = "resize", tmp_path / "in", "-o", tmp_path / "out", "--size", "4", "--scheduler", "inline", "-f", "jpg"
    assert "--masks seg.png" in cli(*words, status=1).stderr
    cli(*words, "--masks", "seg.png", "--boxes", "boxes.npy")
    (sample,) = smr.read(tmp_path / "out").decode("raw")
    assert (sample["seg.png"].tolist(), sample["boxes.npy"].tolist()) == ((3 * np.eye(4)).tolist(), [[0, 0, 4, 2]])
