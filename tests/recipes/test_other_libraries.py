"""The recipes for libraries that only `make test-recipes` installs. Each must resume with the same losses."""

import importlib.util
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from support import INLINE, encoded, recipe

import shardmr as smr

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason="see `make test-recipes`")


@pytest.fixture
def shards(tmp_path):
    """Class n has a bright stripe in its own colour."""

    def sample(number):
        pixels = np.random.default_rng(number).integers(0, 90, (48, 48, 3), np.uint8)
        pixels[8:40, :, number % 3] = 255
        return {"jpg": encoded(Image.fromarray(pixels)), "cls": number % 3, "txt": ("red", "green", "blue")[number % 3]}

    smr.from_items(map(sample, range(330)), samples_per_shard=100).write(tmp_path / "shards", **INLINE)
    return tmp_path / "shards"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("train_jax.py", [], marks=needs("jax")),
        pytest.param("train_timm.py", ["--model", "resnet10t", "--size", 32], marks=needs("timm")),
    ],
)
def test_a_classifier_learns_and_resumes_in_mid_epoch(shards, tmp_path, name, options):
    def run(every):
        arguments = "--classes", 3, "--checkpoint", tmp_path / "saved", "--batch-size", 32, "--epochs", 4
        return recipe(name, shards, shards, *arguments, "--save-every", every, *options)

    whole = run(1)
    (tmp_path / "saved").unlink()
    run(25)  # whose last checkpoint is in the middle of the third epoch
    assert run(1) == whole[whole.index("step 26 ") :]
    assert float(re.findall(r"accuracy ([\d.]+) on 330 ", whole)[-1]) > 0.9


@needs("open_clip")
def test_open_clip_learns_and_resumes(shards, tmp_path):
    """On one rank, since open_clip cannot use several on the CPU."""
    small = {"layers": 1, "width": 64}
    config = {
        "embed_dim": 16,
        "vision_cfg": {**small, "image_size": 32, "patch_size": 16},
        "text_cfg": {**small, "heads": 1},
    }
    (tmp_path / "model").mkdir()
    (tmp_path / "model/open_clip_config.json").write_text(json.dumps({"model_cfg": config}))

    def losses(name, *more):
        recipe(
            "train_open_clip.py", "--train-data", shards, "--model", f"local-dir:{tmp_path}/model", "--logs", tmp_path,
            "--name", name, "--batch-size", 32, "--epochs", 3, "--warmup", 2, "--workers", 1, "--device", "cpu",
            "--precision", "fp32", "--log-every-n-steps", 1, *more,
        )  # fmt: skip
        return list(map(float, re.findall(r"Train Epoch.* Loss: (\S+)", (tmp_path / name / "out.log").read_text())))

    whole = losses("whole")
    shutil.copyfile(tmp_path / "whole/checkpoints/epoch_1.pt", tmp_path / "saved.pt")
    assert len(whole) == 30 and whole[-1] < whole[0] - 0.5
    assert losses("resumed", "--resume", tmp_path / "saved.pt") == whole[10:]
