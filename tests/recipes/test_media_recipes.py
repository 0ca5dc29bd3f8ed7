import json
import re

import numpy as np
import pytest
from media_files import WORDS, movie, sound, tone, word_tokenizer
from support import recipe, torchrun


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("SHARDMR_CLUSTER", "inline")


def test_a_gpt_resumes_on_another_number_of_ranks_with_the_same_losses(tmp_path):
    texts = [" ".join(WORDS[1 + n % 9 : 4 + n % 30]) for n in range(300)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    word_tokenizer().save(str(tmp_path / "tokenizer.json"))

    def losses(checkpoint, steps, ranks):
        said = recipe(
            "train_gpt.py", tmp_path / "a.jsonl", "-o", tmp_path / "out", "--checkpoint", tmp_path / checkpoint, "--steps", steps,
            "--tokenizer", tmp_path, "--vocabulary", len(WORDS), "--length", 16, "--samples-per-shard", 100,
            launcher=torchrun(tmp_path, ranks),
        )  # fmt: skip
        assert f"{len({text for text in texts if len(text.split()) >= 5})} written" in said
        return list(map(float, re.findall(r"loss (\S+)", said)))

    whole = losses("a.pt", 14, 1)
    assert losses("b.pt", 5, 1) + losses("b.pt", 14, 2) == pytest.approx(whole, abs=2e-3) and whole[-1] < whole[0] - 1


def test_speech_comes_in_batches_by_seconds_on_two_ranks(tmp_path):
    for n, seconds in enumerate(np.linspace(0.2, 1.5, 40)):
        (tmp_path / f"{n}.wav").write_bytes(sound(tone(seconds)))
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"audio_filepath": f"{n}.wav", "text": "La"}) for n in range(40))
    )
    said = recipe(
        "train_speech.py",
        tmp_path / "a.jsonl",
        "-o",
        tmp_path / "out",
        "--seconds",
        3,
        "--epochs",
        1,
        launcher=torchrun(tmp_path, 2),
    )
    first, second = re.findall(r"(\d+) steps.* ([\d.]+)% padding", said)
    assert "40 written" in said and first[0] == second[0] and int(first[0]) >= 5 and float(first[1]) < 15


def test_random_clips_train_a_model(tmp_path):
    for n, frames in enumerate([20, 30, 70, 80, 3]):
        (tmp_path / f"in/{n % 2}").mkdir(parents=True, exist_ok=True)
        movie(tmp_path / f"in/{n % 2}/{n}.mp4", frames)
    assert "epoch 1: batches of (4, 3, 16, 64, 64)" in recipe("train_video.py", tmp_path / "in", "-o", tmp_path / "out")
