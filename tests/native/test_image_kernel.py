import io
import os
import random
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT, encoded, mutated, photo

from shardmr import native

pytestmark = pytest.mark.skipif(native.image is None, reason="the image kernel is not built")

FILTERS = [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS]


@st.composite
def axes(draw, side):
    """A range of a side, the size that it gets, and a window of that: (start, length, size, first), count."""
    start = draw(st.integers(0, side - 1))
    size = draw(st.integers(1, 90))
    first = draw(st.integers(0, size - 1))
    return (start, draw(st.integers(1, side - start)), size, first), draw(st.integers(1, size - first))


def rendered(source, channels, rows, columns, *settings):
    out = np.empty((rows[1], columns[1], channels), np.uint8)
    assert native.image.render(source, out, rows[0], columns[0], *settings)
    return out


@given(st.data(), st.integers(1, 150), st.integers(1, 150), st.sampled_from([1, 3]), st.integers(0, 2), st.booleans())
def test_geometry_agrees_with_pillow_on_every_instruction_set(data, height, width, channels, filter, mirrors):
    pixels = np.ascontiguousarray(photo(height, width)[:, :, :channels]) // 2 + 64  # no overshoot is clipped
    rows, columns = data.draw(axes(height)), data.draw(axes(width))
    (top, tall, new_height, first_row), (left, wide, new_width, first_column) = rows[0], columns[0]
    crop = Image.fromarray(pixels if channels == 3 else pixels[:, :, 0]).crop((left, top, left + wide, top + tall))
    expected = np.atleast_3d(np.asarray(crop.resize((new_width, new_height), FILTERS[filter]), int))
    expected = expected[first_row : first_row + rows[1], first_column : first_column + columns[1]]
    got = rendered(pixels, channels, rows, columns, filter, mirrors, 1)
    assert abs(got - (expected[:, ::-1] if mirrors else expected)).max() <= 2
    np.testing.assert_array_equal(got, rendered(pixels, channels, rows, columns, filter, mirrors, 1, False))


@given(
    st.data(), st.integers(8, 260), st.integers(8, 260), st.integers(0, 2), st.booleans(), st.sampled_from([1, 2, 8])
)
def test_decoding_a_region_gives_the_pixels_of_the_whole(data, height, width, subsampling, progressive, shrink):
    restarts = data.draw(st.sampled_from([0, 3]))
    file = encoded(
        photo(height, width), subsampling=subsampling, progressive=progressive, restart_marker_blocks=restarts
    )
    whole = Image.open(io.BytesIO(file))
    whole.draft("RGB", (width // shrink, height // shrink))
    pixels, shrink = np.asarray(whole), whole.decoderconfig[0]
    rows, columns = data.draw(axes(pixels.shape[0])), data.draw(axes(pixels.shape[1]))
    np.testing.assert_array_equal(
        rendered(file, 3, rows, columns, 1, False, shrink), rendered(pixels, 3, rows, columns, 1, False, 1)
    )


@given(st.data(), st.integers(1, 120), st.integers(1, 120), st.sampled_from([1, 40, 90, 100]), st.integers(0, 3))
def test_our_huffman_decoder_gives_what_libjpegs_does(data, height, width, quality, subsampling):
    rng = np.random.default_rng(data.draw(st.integers(0, 9)))
    loudness = rng.choice([0, 4, 255], (height // 8 + 1, width // 8 + 1, 1)).repeat(8, 0).repeat(8, 1)[:height, :width]
    pixels = (photo(height, width) + loudness * rng.integers(-1, 2, (height, width, 3))).clip(0, 255).astype(np.uint8)
    options = {"optimize": data.draw(st.booleans()), "restart_marker_blocks": data.draw(st.sampled_from([0, 1, 2, 7]))}
    file = encoded(
        pixels[:, :, 0] if subsampling == 3 else pixels, quality=quality, subsampling=subsampling % 3, **options
    )
    shrink, channels = data.draw(st.sampled_from([1, 1, 2, 4, 8])), data.draw(st.sampled_from([1, 3]))
    region = data.draw(axes(-(-height // shrink))), data.draw(axes(-(-width // shrink)))
    np.testing.assert_array_equal(
        *(rendered(file, channels, *region, 1, False, shrink, ours) for ours in (True, False))
    )


@pytest.mark.parametrize(
    "rows", [(-1, 4, 4, 0), (0, 9, 4, 0), (0, 0, 4, 0), (0, 4, 3, 0), (0, 4, 4, 1), (0, 4, 4, -1), (np.nan, 4, 4, 0)]
)
def test_a_request_outside_the_image_is_declined(rows):
    for source in (photo(8, 8), encoded(photo(8, 8))):
        assert not native.image.render(source, np.empty((4, 4, 3), np.uint8), rows, (0, 8, 4, 0), 0, False, 1)


def test_a_mutated_jpeg_is_declined_or_rendered_within_its_buffer():
    image, rng, declined = Image.fromarray(photo(70, 90)), random.Random(0), 0
    files = [
        *(encoded(image, subsampling=n, progressive=n == 1, restart_marker_rows=n // 2) for n in range(3)),
        *(encoded(image.convert(mode)) for mode in ("L", "CMYK")),
    ]
    for _ in range(rounds := int(os.environ.get("FUZZ_ROUNDS", 500))):
        shrink, channels = rng.choice([1, 1, 2, 4, 8]), rng.choice([1, 3])
        rows, columns = ((rng.uniform(0, 30) / shrink, rng.uniform(1, 40) / shrink, 20, 2) for _ in "yx")
        guarded = np.full((3, 9, 17, channels), 7, np.uint8)
        source = mutated(rng.choice(files), rng)
        settings, plain = (rows, columns, rng.randrange(3), True, shrink), np.empty_like(guarded[1])
        is_done = native.image.render(source, guarded[1], *settings)
        if is_done and native.image.render(source, plain, *settings, False):
            np.testing.assert_array_equal(guarded[1], plain)
        declined += not is_done
        assert (guarded[::2] == 7).all()
    assert 0.2 * rounds < declined < 0.95 * rounds


@pytest.mark.skipif(not all(map(shutil.which, ["aarch64-linux-gnu-gcc", "qemu-aarch64"])), reason="needs Arm's tools")
def test_neon_gives_the_bytes_of_plain_c(tmp_path):
    sources = [ROOT / "tests/native/compare_vectors.c", ROOT / "shardmr/native/resample.c"]
    build = [
        "aarch64-linux-gnu-gcc",
        "-O3",
        "-static",
        f"-I{ROOT}/shardmr/native",
        *sources,
        "-lm",
        "-o",
        tmp_path / "a",
    ]
    subprocess.run(build, check=True, env={"PATH": os.environ["PATH"]})
    assert subprocess.check_output([shutil.which("qemu-aarch64"), tmp_path / "a"], env={}) == b"NEON: 0 of 300 differ\n"
