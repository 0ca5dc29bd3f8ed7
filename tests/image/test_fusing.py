"""Fused image ops, with the kernel and on the portable path."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import cli, encoded, photo, psnr

import shardmr as smr
from shardmr import native
from shardmr.common.errors import SampleError
from shardmr.image import CenterCrop, RandomCrop, RandomHorizontalFlip, RandomResizedCrop, Resize

OPS = [
    Resize(50),
    Resize((40, 70), "bicubic"),
    Resize(33, "nearest"),
    CenterCrop(45),
    CenterCrop(90),
    RandomCrop(30, padding=4),
    RandomResizedCrop(48),
    RandomHorizontalFlip(),
]


@pytest.fixture(autouse=True, params=["kernel", "portable"])
def path(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(native, "image", None)
    elif native.image is None:
        pytest.skip("the image kernel is not built")
    return request.param


def through(ops, samples, between=None):
    dataset = smr.from_items(samples)
    for op in ops:
        dataset = dataset.map(op).map(between) if between else dataset.map(op)
    return dataset


@given(
    st.lists(st.sampled_from(OPS), min_size=2, max_size=4), st.integers(31, 260), st.integers(31, 260), st.booleans()
)
def test_fused_ops_draw_and_give_what_they_do_one_by_one(ops, height, width, is_turned):
    exif = Image.Exif()
    exif[0x0112] = 6 if is_turned else 1
    samples = [{"jpg": encoded(photo(height, width), exif=exif)}] * 2
    for fused, apart in zip(through(ops, samples), through(ops, samples, dict), strict=True):
        assert fused["jpg"].shape == apart["jpg"].shape and fused["jpg"].flags.writeable
        assert psnr(fused["jpg"], apart["jpg"]) > 35


def test_masks_and_boxes_follow_fused_ops():
    sample = {"jpg": encoded(photo()), "png": encoded(photo()[:, :, 0] // 64, "PNG"), "b": np.array([[9.0, 9, 99, 70]])}
    ops = [
        make(*size, masks="png", boxes="b") for make, *size in [(Resize, 60), (RandomCrop, 40), (RandomHorizontalFlip,)]
    ]
    for fused, apart in zip(through(ops, [sample] * 6), through(ops, [sample] * 6, dict), strict=True):
        assert (fused["png"] == apart["png"]).all() and (fused["b"] == apart["b"]).all()


def test_explain_says_what_is_fused():
    plan = through([Resize(50), CenterCrop(40)], [{"jpg": b""}]).explain().splitlines()
    assert ["fused" in line for line in plan if "map(" in line] == [True, False]


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-40]])
def test_a_damaged_jpeg_is_an_error(damage, progressive):
    sample = {"__key__": "broken", "jpg": damage(encoded(photo(300, 400), progressive=progressive))}
    with pytest.raises(SampleError, match="broken"):
        list(through([Resize(64), CenterCrop(56)], [sample]))


def test_what_the_kernel_declines_goes_to_pillow():
    for mode in ("CMYK", "L"):
        image = Image.fromarray(photo()).convert(mode)
        (got,) = through([Resize(60), RandomHorizontalFlip(1.0)], [{"jpg": encoded(image, quality=98)}])
        assert psnr(got["jpg"][:, ::-1], image.convert("RGB").resize((80, 60), Image.Resampling.BILINEAR)) > 40


def test_the_version_names_the_path(path):
    environment = {**os.environ, "SHARDMR_PORTABLE": str(int(path == "portable"))}
    assert path in cli("--version", env=environment).stdout.splitlines()[1].split(",")[0]
