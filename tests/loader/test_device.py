import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance
from support import encoded, photo, psnr

import shardmr as smr
from shardmr.device import CenterCrop, ColorJitter, DecodeJpeg, Normalize, RandomCrop, RandomHorizontalFlip

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
PIXELS = photo(12, 16)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def run(device, ops, images=(PIXELS,) * 40):
    dataset = smr.from_items([{"jpg": image} for image in images]).to_tuple("jpg")
    ((batch,),) = dataset.loader(len(images), shuffle=False, workers=0, device=device, on_device=ops)
    assert batch.device.type == device and batch.is_contiguous(memory_format=torch.channels_last)
    return batch.permute(0, 2, 3, 1).cpu().numpy()


def test_without_ops_uint8_arrives_unchanged(device):
    assert run(device, []).dtype == np.uint8 and (run(device, []) == PIXELS).all()


def test_normalize_scales_and_shifts_each_channel(device):
    expected = (PIXELS / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(run(device, [Normalize((0.1, 0.2, 0.3), 0.5)])[0], expected, atol=1e-5)
    assert run(device, [Normalize(dtype=torch.float16), lambda images: images * 0]).dtype == np.float16


def test_crops_and_flips_differ_from_image_to_image(device):
    padded = np.pad(PIXELS, ((1, 1), (1, 1), (0, 0)))
    possible = {padded[top : top + 12, left : left + 16].tobytes() for top in range(3) for left in range(3)}
    assert {crop.tobytes() for crop in run(device, [RandomCrop((12, 16), padding=1)], [PIXELS] * 200)} == possible
    assert {image.tobytes() for image in run(device, [RandomHorizontalFlip()])} == {
        PIXELS.tobytes(),
        PIXELS[:, ::-1].tobytes(),
    }
    assert (run(device, [CenterCrop(4)]) == PIXELS[4:8, 6:10]).all()


@pytest.mark.parametrize(
    ("name", "enhancer"), [("brightness", "Brightness"), ("contrast", "Contrast"), ("saturation", "Color")]
)
def test_colour_jitter_is_pillows_enhancement_by_some_factor_in_range(device, name, enhancer):
    factors = np.linspace(0.6, 1.4, 81)
    references = [getattr(ImageEnhance, enhancer)(Image.fromarray(PIXELS)).enhance(factor) for factor in factors]
    scores = np.array(
        [[psnr(image, reference) for reference in references] for image in run(device, [ColorJitter(**{name: 0.4})])]
    )
    assert scores.max(1).min() > 45 and np.ptp(factors[scores.argmax(1)]) > 0.6


def test_hue_jitter_changes_colour_and_keeps_grey(device):
    grey = np.full((4, 4, 3), 100, np.uint8)
    assert (run(device, [ColorJitter(hue=0.5)], [grey] * 4) == 100).all()
    assert len({image.tobytes() for image in run(device, [ColorJitter(hue=0.2)])}) > 30
    assert (run(device, [ColorJitter()]) == PIXELS).all()


def test_draws_repeat_on_any_number_of_ranks_and_after_a_resume_and_fields_share_them(device):
    dataset = smr.from_items([{"jpg": PIXELS, "seg.png": PIXELS}] * 16).to_tuple("jpg seg.png")
    options = {"device": device, "on_device": [RandomCrop(8), RandomHorizontalFlip(), ColorJitter(0.3)]}
    whole = dataset.loader(4, workers=1, **options)
    batches = iter(whole)
    next(batches)
    state = whole.state_dict()
    halves = [dataset.loader(2, rank=rank, world_size=2, workers=0, **options) for rank in range(2)]
    for half in halves:
        half.load_state_dict(state)
    for (images, masks), (first, _), (second, _) in zip(batches, *halves, strict=True):
        assert torch.equal(images, masks) and torch.equal(images, torch.cat([first, second]))


def test_jpegs_decode_on_the_device_with_odd_ones_on_the_cpu(device):
    exif = Image.Exif()
    exif[0x0112] = 6
    large = photo(64, 64)
    images = [
        encoded(large),
        encoded(large, "PNG"),
        encoded(np.rot90(large), exif=exif),
        encoded(Image.fromarray(large).convert("CMYK")),
    ]
    expected = Image.fromarray(large).resize((32, 32), Image.BILINEAR)
    assert min(psnr(image, expected) for image in run(device, [DecodeJpeg(32)], images)) > 28
    assert len({image.tobytes() for image in run(device, [DecodeJpeg(8, scale=(0.1, 1))], images[:1] * 8)}) == 8
    with pytest.raises(smr.ShardmrError, match="sample number 1 "):
        run(device, [DecodeJpeg(8)], [images[0], images[0][:700]])


def test_decoding_on_the_gpu_names_its_extra(monkeypatch):
    from shardmr.loader.device.ops import decode_ordinary

    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    with pytest.raises(smr.ShardmrError, match=r'pip install "\.\[gpu\]"'):
        decode_ordinary([], torch.device("cuda"))


@pytest.mark.parametrize(
    ("ops", "images", "words"),
    [
        ([Normalize()], [b"bytes"], "no images"),
        ([RandomCrop(99)], [PIXELS], "does not fit"),
        ([smr.image.Resize(4)], [PIXELS], "shardmr.device"),
    ],
)
def test_misused_ops_are_clear_errors(ops, images, words):
    with pytest.raises(smr.ShardmrError, match=words):
        run("cpu", ops, images)
