import gzip
import io
import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import INLINE, encoded, photo, psnr

import shardmr as smr


def decoded(field, data, *arguments, **options):
    (sample,) = smr.from_items([{field: data}]).decode(*arguments, **options)
    return sample[field]


def stored(tmp_path, field, value):
    (sample,) = smr.from_items([{field: value}]).write(tmp_path / "out", **INLINE).dataset
    return sample[field]


@pytest.mark.parametrize(
    ("field", "data", "value"),
    [
        ("txt", b"\xef\xbb\xbfcaf\xc3\xa9", "café"),
        ("cls", b" 7\r\n", 7),
        ("json", b"null", None),
        ("meta.json", '\ufeff{"a": 1}'.encode(), {"a": 1}),
        ("json", '{"a": "é"}'.encode("utf-16"), {"a": "é"}),
        ("json.gz", gzip.compress(b"[1]", mtime=0), [1]),
        ("wav", b"RIFF", b"RIFF"),
        ("txt", "decoded already", "decoded already"),
    ],
)
def test_fields_decode_by_extension(field, data, value):
    assert decoded(field, data) == value


@pytest.mark.parametrize(
    ("field", "value", "data"),
    [
        ("cls", "cat", "cat"),
        ("cls", "4", b"4"),
        ("cls", np.int64(4), b"4"),
        ("json", {"a": np.float32(0.5), "b": np.arange(2)}, b'{"a": 0.5, "b": [0, 1]}'),
        ("json", None, b"null"),
        ("jpg", b"untouched", b"untouched"),
    ],
)
def test_fields_encode_by_extension(tmp_path, field, value, data):
    assert stored(tmp_path, field, value) == data


@pytest.mark.parametrize("mode", ["l", "rgb", "rgba"])
def test_every_decoder_name_gives_its_form(mode):
    data = encoded(photo(6, 8), "PNG")
    expected = np.asarray(Image.open(io.BytesIO(data)).convert(mode.upper()))
    planes = np.atleast_3d(expected).transpose(2, 0, 1)
    for kind, want in {
        f"{mode}8": expected,
        mode: expected / 255,
        f"torch{mode}8": planes,
        f"torch{mode}": planes / 255,
    }.items():
        got = decoded("png", data, kind)
        assert ("torch" in type(got).__module__) == ("torch" in kind)
        assert np.asarray(got).dtype == (np.uint8 if "8" in kind else np.float32)
        np.testing.assert_allclose(np.asarray(got), want, atol=1e-6)
    assert decoded("png", data, f"pil{mode}").mode == mode.upper()


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "ppm", "tiff", "bmp", "gif", "avif"])
def test_images_survive_each_format(tmp_path, extension):
    assert psnr(decoded(extension, stored(tmp_path, extension, photo())), photo()) > 26


def test_raw_keeps_depth_and_palette_indices(tmp_path):
    depth = np.arange(12, dtype=np.uint16).reshape(3, 4) * 5000
    again = decoded("png", stored(tmp_path, "png", depth), "raw")
    assert again.dtype == np.uint16 and (again == depth).all()
    mask = Image.fromarray(np.full((2, 2), 3, np.uint8)).convert("P")
    mask.putpalette([9, 9, 9] * 4)
    assert decoded("png", encoded(mask, "PNG"), "raw").tolist() == [[3, 3], [3, 3]]


def transparent_palette():
    image = Image.new("P", (8, 8), 0)
    image.putpalette([10, 20, 30])
    return encoded(image, "PNG", transparency=0)


ODD = {
    "cmyk": (encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0))), (255, 0, 0)),
    "grey": (encoded(Image.new("L", (8, 8), 90)), (90, 90, 90)),
    "png named jpg": (encoded(Image.new("RGB", (8, 8), (0, 255, 0)), "PNG"), (0, 255, 0)),
    "16-bit png": (encoded(np.full((8, 8), 32896, np.uint16), "PNG"), (128, 128, 128)),
    "16-bit pgm": (encoded(np.full((8, 8), 32896, np.uint16), "PPM"), (128, 128, 128)),
    "transparent": (encoded(Image.new("RGBA", (8, 8), (255, 0, 0, 0)), "PNG"), (255, 255, 255)),
    "half transparent grey": (encoded(Image.new("LA", (8, 8), (0, 128)), "PNG"), (127, 127, 127)),
    "transparent palette": (transparent_palette(), (255, 255, 255)),
}
WAYS = {
    "rgb8": lambda data: decoded("jpg", data),
    "pil": lambda data: np.asarray(decoded("jpg", data, "pil")),
    "crop": lambda data: smr.image.CenterCrop(8)(data),
    "resize": lambda data: smr.image.Resize(4)(data),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ODD)
def test_odd_images_show_their_true_colour_on_every_path(kind, way):
    data, colour = ODD[kind]
    np.testing.assert_allclose(WAYS[way](data)[0, 0], colour, atol=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_come_out_upright(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(photo(256, 384), format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert psnr(decoded("jpg", data), upright) > 50
    assert psnr(decoded("jpg", data, "pil"), upright) > 50
    assert psnr(smr.image.Resize((40, 40))(data), upright.resize((40, 40), Image.BICUBIC)) > 35
    assert psnr(smr.image.CenterCrop(32)(data), smr.image.CenterCrop(32)(upright)) > 50


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("data", [encoded(photo(400, 400))[:-3000], b"<html>", b""], ids=["cut", "html", "empty"])
def test_a_broken_image_is_an_error_on_every_path(way, data):
    with pytest.raises(smr.ShardmrError, match="Field"):
        WAYS[way](data)


def test_pickles_load_only_when_allowed(tmp_path):
    import torch

    with pytest.raises(smr.ShardmrError, match=r'000000000.*"pyd".*allow_pickle'):
        decoded("pyd", pickle.dumps({1}))
    assert decoded("pyd", pickle.dumps({1}), allow_pickle=True) == {1}
    np.save(objects := io.BytesIO(), np.array([{}], object))
    with pytest.raises(smr.ShardmrError, match="pickle"):
        decoded("npy", objects.getvalue())
    assert decoded("pth", stored(tmp_path, "pth", torch.ones(2))).tolist() == [1, 1]
    torch.save(io.BytesIO(), other := io.BytesIO())
    with pytest.raises(smr.ShardmrError, match="allow_pickle"):
        decoded("pth", other.getvalue())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_too_many_pixels_are_refused(limit, way, format):
    limit("image_pixels", 100)
    with pytest.raises(smr.ShardmrError, match="SHARDMR_IMAGE_PIXELS"):
        WAYS[way](encoded(photo(), format))


def test_a_field_that_unpacks_too_far_is_refused(limit):
    limit("decompressed_bytes", 10_000)
    np.savez_compressed(archive := io.BytesIO(), x=np.zeros(10_000))
    for field, data in {"txt.gz": gzip.compress(bytes(20_000)), "npz": archive.getvalue()}.items():
        with pytest.raises(smr.ShardmrError, match="decompressed_bytes"):
            decoded(field, data)
