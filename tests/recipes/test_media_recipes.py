import json
import re

import numpy as np
import pytest
from media_files import WORDS, movie, sound, tone, word_tokenizer
from support import encoded, photo, recipe, torchrun

import shardmr as smr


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


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_packed_chat_has_the_loss_that_it_has_alone(tmp_path, monkeypatch, ranks):
    (tmp_path / "a.jpg").write_bytes(encoded(photo(seed=1)))
    (tmp_path / "b.jpg").write_bytes(encoded(photo(seed=2)))
    chats = [
        {
            **[{}, {"image": "a.jpg"}, {"image": ["b.jpg", "a.jpg"]}][n % 3],
            "conversations": [
                {"from": "human", "value": "<image>\n" * (n % 3) + WORDS[1 + n % 5]},
                {"from": "gpt", "value": " ".join(WORDS[10 : 12 + n % 7])},
            ],
        }
        for n in range(200)
    ]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    (tmp_path / "text.jsonl").write_text("\n".join([json.dumps({"text": " ".join(WORDS[20:90])})] * 20))
    word_tokenizer().save(str(tmp_path / "tokenizer.json"))
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ 'assistant ' * add_generation_prompt }}"
    )
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "[UNK]", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    monkeypatch.setenv("SHARDMR_CLUSTER", "inline")

    def train(out, steps):
        return recipe(
            "train_llava.py", tmp_path / "chats.json", "-o", tmp_path / out, "--text", tmp_path / "text.jsonl", "--steps", steps,
            "--tokenizer", tmp_path, "--length", 128, launcher=torchrun(tmp_path, ranks) if ranks > 1 else (),
        )  # fmt: skip

    said = train("run", 10)
    if ranks > 1:
        whole, resumed = (re.findall(r"loss (\S+) packed", train(out, 20)) for out in ("whole", "run"))
        assert list(map(float, resumed)) == pytest.approx(list(map(float, whole)), abs=1e-3)
    found = np.array(re.findall(r"with (\d) images: loss (\S+) packed, (\S+) alone", said), float)
    assert set(found[:, 0]) == {0, 1, 2} and found[:, 1] == pytest.approx(found[:, 2], abs=1e-4)
    for sample in smr.read(tmp_path / "run/chats").take(7).decode(only="npy"):
        assert [n for n in sample["labels.npy"] if n >= 0] == [*range(10, 12 + int(sample["__key__"]) % 7)]
