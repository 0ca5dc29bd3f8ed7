import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import encoded, photo, psnr

import shardmr as smr
from shardmr.image import CenterCrop, RandomCrop, RandomHorizontalFlip, RandomResizedCrop, Resize


def mapped(op, value, count=1):
    return [sample["jpg"] for sample in smr.from_items([{"jpg": value}] * count).map(op)]


@pytest.mark.parametrize("interpolation", ["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"])
@pytest.mark.parametrize("shape", [(30, 50), (375, 500), (1203, 1601)])
def test_resize_agrees_with_pillow(shape, interpolation):
    data = encoded(photo(*shape), quality=95)
    expected = Image.open(io.BytesIO(data)).resize((96, 64), Image.Resampling[interpolation.upper()])
    assert psnr(Resize((64, 96), interpolation)(data), expected) > 42


def test_resize_scales_the_shorter_side():
    assert Resize(60)(photo(120, 160)).shape == (60, 80, 3)
    assert Resize(60)(photo(161, 120)).shape == (80, 60, 3)


def test_every_form_of_image_gives_the_same_writable_array():
    import torch

    pixels = photo()
    forms = [
        encoded(pixels, "PNG"),
        Image.fromarray(pixels),
        next(iter(smr.from_items([{"png": encoded(pixels, "PNG")}]).decode("rgb")))["png"],
        torch.from_numpy(pixels).permute(2, 0, 1),
    ]
    for op in (Resize(32), CenterCrop(32), RandomCrop(32), RandomResizedCrop(32), RandomHorizontalFlip(1.0)):
        (expected,) = mapped(op, pixels)
        for form in forms:
            (got,) = mapped(op, form)
            assert got.dtype == np.uint8 and got.flags.writeable and got.flags.c_contiguous
            np.testing.assert_array_equal(got, expected)
    assert Resize(8)(pixels[:, :, 0]).shape == (8, 10, 1)


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([0, 1, 2]), st.booleans(), st.integers(0, 99))
def test_decoding_only_the_rows_of_a_crop_changes_no_pixel(height, width, subsampling, progressive, seed):
    data = encoded(photo(height, width), subsampling=subsampling, progressive=progressive)
    (whole,) = smr.from_items([{"jpg": data}]).decode()
    for op in (RandomCrop(40, padding=3, seed=seed), RandomResizedCrop(100, seed=seed)):
        np.testing.assert_array_equal(mapped(op, data), mapped(op, whole["jpg"]))


def test_a_scaled_decode_keeps_the_crop_in_place():
    data = encoded(photo(1001, 1503), quality=95)
    crops = (mapped(RandomResizedCrop(32), form, 20) for form in (data, Image.open(io.BytesIO(data))))
    assert min(map(psnr, *crops)) > 38


def test_center_crop_takes_the_middle_and_pads_with_black():
    pixels = photo(10, 20)
    np.testing.assert_array_equal(CenterCrop((4, 6))(pixels), pixels[3:7, 7:13])
    np.testing.assert_array_equal(CenterCrop((14, 20))(pixels), np.pad(pixels, ((2, 2), (0, 0), (0, 0))))


def test_random_ops_vary_by_sample_and_seed_and_repeat():
    grid = np.indices((6, 6, 1), np.uint8)[:2, ..., 0].transpose(1, 2, 0)
    corners = [tuple(crop[0, 0]) for crop in mapped(RandomCrop(4), grid, 200)]
    assert set(corners) == {(top, left) for top in range(3) for left in range(3)}
    assert corners == [tuple(crop[0, 0]) for crop in mapped(RandomCrop(4), grid, 200)]
    assert corners != [tuple(crop[0, 0]) for crop in mapped(RandomCrop(4, seed=1), grid, 200)]
    flips = [image.tolist() for image in mapped(RandomHorizontalFlip(), grid, 200)]
    assert flips.count(grid.tolist()) + flips.count(grid[:, ::-1].tolist()) == 200
    assert 70 < flips.count(grid.tolist()) < 130


def test_named_fields_share_their_draws_and_others_stay_bytes():
    sample = {"jpg": photo(), "seg.png": photo(), "thumb.png": b"untouched"}
    (got,) = smr.from_items([sample]).map(RandomCrop(16, field="jpg seg.png"))
    assert (got["jpg"] == got["seg.png"]).all() and got["thumb.png"] == b"untouched"
    with pytest.raises(smr.ShardmrError, match=r"several image fields.*field="):
        Resize(8)(sample)


@pytest.mark.parametrize(
    "make", [lambda: Resize(0), lambda: Resize((1, 2, 3)), lambda: Resize(2.5), lambda: Resize(8, "cubic")]
)
def test_bad_arguments_are_refused_at_once(make):
    with pytest.raises(smr.ShardmrError):
        make()


@pytest.mark.parametrize("op", [Resize(256), CenterCrop(50_000), RandomResizedCrop(50_000)])
def test_a_result_past_the_limit_of_pixels_is_refused(op):
    with pytest.raises(smr.ShardmrError, match="image_pixels"):
        mapped(op, encoded(photo(1, 20_000), "PNG"))
