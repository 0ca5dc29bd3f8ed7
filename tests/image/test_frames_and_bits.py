"""No frame or bit of an image is cut unless the user asks."""

import io
import struct
import zlib

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from support import INLINE, encoded, photo, read_tars

import shardmr as smr
from shardmr.cli import main
from shardmr.image import CenterCrop, EightBits, FirstFrame, RandomHorizontalFlip, Resize

FRAMES = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue", "green")]
DEEP = photo(8, 8).astype(np.uint16) * 251
JOBS = {"decode": lambda data: data.decode(), "an op": lambda data: data.map(Resize(8))}


def deep_png():
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in DEEP)
    header = struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def pixels(folder, field):
    return np.array(Image.open(io.BytesIO(read_tars(folder)[0][field])))


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("form", ["GIF", "PNG", "WEBP", "TIFF"])
def test_several_frames_are_an_error_until_the_first_is_asked_for(tmp_path, form, job):
    field, data = form.lower(), encoded(FRAMES[0], form, save_all=True, append_images=FRAMES[1:], lossless=True)
    dataset = smr.from_items([{field: data}])
    with pytest.raises(smr.ShardmrError, match=r"3 frames or pages.*FirstFrame"):
        JOBS[job](dataset).write(tmp_path / "refused", **INLINE)
    assert next(iter(JOBS[job](dataset.map(FirstFrame()))))[field][0, 0].tolist() == [255, 0, 0]
    stored = dataset.write(tmp_path / "copied", **INLINE).dataset
    assert read_tars(tmp_path / "copied")[0][field] == data and "cannot" not in stored.show()._repr_html_()
    for line in (["check", "--decode"], ["resize", "--first-frame", "-o", str(tmp_path / "small")]):
        assert CliRunner().invoke(main, [*line, str(tmp_path / "copied"), "--client", "inline"]).exit_code == 0


def test_a_photos_preview_is_no_frame_and_a_still_image_keeps_its_bytes():
    items = [
        {"jpg": encoded(FRAMES[0], "MPO", save_all=True, append_images=FRAMES[1:])},
        {"gif": encoded(FRAMES[0], "GIF")},
    ]
    dataset = smr.from_items(items)
    assert len(list(dataset.decode("pil"))) == 2 and list(dataset.map(FirstFrame()).map(EightBits())) == list(dataset)


@pytest.mark.parametrize("job", [*JOBS, "a map"])
@pytest.mark.parametrize("field", ["png", "ppm"])
def test_a_job_stores_16_bit_colour_with_8_only_if_asked(tmp_path, field, job):
    dataset = smr.from_items(
        [{field: deep_png() if field == "png" else b"P6 8 8 65535\n" + DEEP.astype(">u2").tobytes()}]
    )
    ops = JOBS.get(job, lambda data: data.decode().map(lambda sample: {field: sample[field] + 0}))
    for refused in (ops(dataset), dataset.decode("raw"), dataset.map(CenterCrop(4)).decode("raw")):
        with pytest.raises(smr.ShardmrError, match="EightBits"):
            refused.write(tmp_path / "refused", existing="overwrite", **INLINE)
    ops(dataset.map(EightBits())).write(tmp_path / "cut", **INLINE)
    assert np.abs(pixels(tmp_path / "cut", field) - DEEP / 257).max() <= 1
    assert ops(dataset).rename(jpg=field).write(tmp_path / "jpeg", **INLINE).written == 1


def test_a_job_keeps_the_16_bits_of_a_grey_image_through_its_ops(tmp_path):
    grey = DEEP[..., 0].repeat(2, 0).repeat(2, 1)
    dataset = smr.from_items([{"png": encoded(grey, "PNG")}])
    dataset.map(RandomHorizontalFlip(1.0)).map(Resize(8, "box")).write(tmp_path / "out", **INLINE)
    assert np.array_equal(pixels(tmp_path / "out", "png"), DEEP[:, ::-1, 0])
    for refused in (dataset.decode(), dataset.map(CenterCrop(4)).decode(), smr.from_items([{"png": DEEP}])):
        with pytest.raises(smr.ShardmrError, match="bits"):
            refused.write(tmp_path / "refused", existing="overwrite", **INLINE)
