import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from media_files import WORDS, word_tokenizer
from support import INLINE, cli

import shardmr as smr
from shardmr.common.errors import UsageError

TOKENIZER = word_tokenizer()
TOKENIZE = smr.text.Tokenize(TOKENIZER)


def documents(lengths, word="w1"):
    return smr.from_items([{"txt": f"{word} " * length} for length in lengths], samples_per_shard=100)


@given(st.lists(st.lists(st.sampled_from([*WORDS[1:-1], "é", "\n"])).map(" ".join), min_size=1))
def test_the_ids_are_the_librarys_from_text_or_bytes(texts):
    library = TOKENIZER.compile() if hasattr(TOKENIZER, "compile") else TOKENIZER
    samples = [{"txt": text.encode() if at % 2 else text} for at, text in enumerate(texts)]
    found = [sample["ids.npy"] for sample in smr.from_items(samples).map(TOKENIZE)]
    assert [ids.tolist() for ids in found] == [library.encode(text).ids for text in texts]
    assert {ids.dtype.name for ids in found} == {"uint16"}


def test_a_file_travels_to_the_workers_and_a_rerun_notices_its_change(tmp_path, client):
    TOKENIZER.save(str(path := tmp_path / "tokenizer.json"))
    dataset = documents([1, 2]).map(smr.text.Tokenize(tmp_path))
    text = path.read_text()
    path.unlink()
    assert [len(sample["ids.npy"]) for sample in dataset.write(tmp_path / "out", client=client).dataset.decode()] == [
        1,
        2,
    ]
    path.write_text(text)
    assert documents([1, 2]).map(smr.text.Tokenize(path)).write(tmp_path / "out", **INLINE).shards_reused == 1
    path.write_text(text.replace('"w7"', '"seven"'))
    with pytest.raises(smr.ShardmrError, match="code has changed"):
        documents([1, 2]).map(smr.text.Tokenize(path)).write(tmp_path / "out", **INLINE)


def test_what_is_no_tokenizer_or_no_text_is_named(tmp_path):
    with pytest.raises(UsageError, match="got a builtin_function"):
        smr.text.Tokenize(len)
    with pytest.raises(smr.ShardmrError, match="not found"):
        smr.text.Tokenize(tmp_path / "absent.json")
    samples = [{"txt": "w1"}, {"txt": b"\xff"}, {"text": "w1"}, {"txt": 3}, {"txt": ""}]
    report = smr.from_items(samples).map(TOKENIZE).write(tmp_path / "out", max_failures=3, **INLINE)
    assert (report.written, report.failed, report.tokens_in) == (2, 3, 1)
    assert 'no field "txt"; its fields are text' in repr(report)


def test_reports_count_tokens(tmp_path):
    tokens = documents([3, 5, 9]).map(TOKENIZE)
    for number, (dataset, counts) in enumerate(
        [
            (tokens, (17, 17, 0)),
            (
                tokens.filter(lambda sample: len(sample["ids.npy"]) > 3).shuffle_all().rename({"ids.npy": "x.npy"}),
                (17, 14, 0),
            ),
            (tokens.pack_sequences("ids.npy", 8, eos=1).select("ids.npy"), (17, 24, 4)),
            (smr.read(tmp_path / "0").pack_sequences("ids.npy", 8), (17, 24, 7)),
        ]
    ):
        reports = [dataset.write(out := tmp_path / str(number), **INLINE) for _ in range(2)]
        for found in (*reports, smr.attach(out).status()):
            assert (found.tokens_in, found.tokens_out, found.tokens_padded) == counts
    assert "17 in, 24 out, 7 of them padding" in cli("status", out).stdout


@pytest.mark.parametrize("use", [list, lambda mix: mix.loader(4, workers=0, format="numpy")])
def test_a_mix_of_packed_datasets_holds_its_weights_in_tokens(use):
    short, long = documents([3, 9] * 1500, "w1"), documents([200] * 100, "w2")
    mix = smr.mix([own.map(TOKENIZE).pack_sequences("ids.npy", 20) for own in (short, long)], [0.75, 0.25])
    counts = np.bincount(np.concatenate([row["ids.npy"].ravel() for row in use(mix)]))
    assert counts[2] / counts[2:].sum() == pytest.approx(0.75, abs=0.03)


def test_short_documents_and_packed_rows_take_little_room(tmp_path):
    rng = np.random.default_rng(0)
    lines = [json.dumps({"txt": " ".join(rng.choice(WORDS[1:-1], 30))}) for _ in range(2000)]
    size = (tmp_path / "a.jsonl").write_text("\n".join(lines))
    tokens = smr.from_table(tmp_path / "a.jsonl").map(TOKENIZE).select("ids.npy")
    tokens.write(f"{tmp_path}/%d.tar.zst", **INLINE)
    assert (tmp_path / "0.tar.zst").stat().st_size < size
    report = tokens.pack_sequences("ids.npy", 2048).select("ids.npy").write(f"{tmp_path}/rows%d.tar", **INLINE)
    assert (tmp_path / "rows0.tar").stat().st_size - 10240 < 1.3 * 2 * report.tokens_out


def test_tokens_are_counted_before_a_skip_too(tmp_path):
    tokens = smr.from_items([{"txt": "w1 w2 w3"}] * 10).map(smr.text.Tokenize(word_tokenizer())).select("ids.npy")
    report = tokens.skip(4).write(tmp_path / "a", **INLINE)
    assert (report.tokens_in, report.tokens_out) == (30, 18)
    report = tokens.pack_sequences("ids.npy", 8).skip(1).write(tmp_path / "b", **INLINE)
    assert (report.tokens_in, report.tokens_out, report.tokens_padded) == (30, 24, 2)


@pytest.mark.parametrize("setting", ["truncation", "padding"])
def test_a_tokenizers_file_neither_cuts_nor_pads(tmp_path, setting):
    saved = {
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 99}, "direction": "Right", "pad_to_multiple_of": None, "pad_id": 0, "pad_type_id": 0,
            "pad_token": "[UNK]",
        },
    }  # fmt: skip
    settings = json.loads(word_tokenizer().to_str())
    del settings[setting]
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings | {setting: saved[setting]}))
    (sample,) = smr.from_items([{"txt": "w0 " * 9}]).map(smr.text.Tokenize(tmp_path, add_special_tokens=False))
    assert sample["ids.npy"].tolist() == [1] * 9
