"""`decontaminate`, and `distinct_near(keep=)`."""

import random
import re

import pandas as pd
import pytest
from support import INLINE, cli, keys, read_tars

import shardmr as smr

QUESTION = "A farmer's well-kept orchard has 12 rows of trees, and each row holds 3.5 times as many as the last."
CHINESE = "一个农民的果园里有十二行树，每一行的树都比上一行多三倍半。"  # noqa: RUF001
THAI = "ชาวสวนคนหนึ่งมีต้นไม้สิบสองแถว และแต่ละแถวมีต้นไม้มากกว่าแถวก่อนหน้าสามเท่าครึ่ง"


def docs(texts):
    return smr.from_items([{"txt": text} for text in texts], samples_per_shard=7)


@pytest.mark.parametrize("seed", range(12))
def test_it_drops_what_plain_sets_of_runs_would(seed):
    rng, size = random.Random(seed), [1, 2, 3, 5, 13, 20][seed % 6]
    words = [f"{rng.choice('xyzé')}{'o' * rng.randrange(8)}{n}q" for n in range(400 if size < 3 else 12)]
    items = [rng.choices(words, k=rng.randint(size, size + 9)) for _ in range(15)]
    texts = []
    for _ in range(80):
        start = rng.randrange(6)
        taken = rng.choice(items)[start : start + size + rng.choice([-1, -1, 0, 1])]
        texts.append([*rng.choices(words, k=rng.randrange(4)), *taken, *rng.choices(words, k=rng.randrange(4))])

    def runs(own):
        return {tuple(own[at : at + size]) for at in range(len(own) - size + 1)}

    def spelled(own):
        return "".join(rng.choice([word, word.upper()]) + rng.choice([" ", ", ", "\n", " — ", "... "]) for word in own)

    data, evals = docs(map(spelled, texts)), list(map(spelled, items))
    matches = [{at for at, item in enumerate(items) if runs(item) & runs(text)} for text in texts]
    assert [int(key) for key in keys(data.decontaminate(evals, ngram=size))] == [n for n in range(80) if not matches[n]]
    dropped = list(data.contaminated(evals, ngram=size))
    assert 0 < len(dropped) == sum(map(bool, matches)) < 80
    assert all(int(own["test_item"]) in matches[int(own["__key__"])] for own in dropped)
    assert all(own["test_item.txt"] == evals[int(own["test_item"])] for own in dropped)


def test_no_spelling_hides_a_test_item_and_no_common_phrase_is_taken_for_one(caplog):
    wide = "".join(chr(ord(own) + 0xFEE0) if own.isalpha() else own for own in QUESTION)
    leaked = [
        f"See: {QUESTION.upper()} (sic)", re.sub(r"[^\w\s]", "", QUESTION), re.sub(r"\W", " ", QUESTION), wide,
        QUESTION.replace("'", "\u2019").replace("r", "r\u00ad").replace(" ", "\u00a0"),
        f"题目{CHINESE[:12]} {CHINESE[13:]}答案",
        " ".join(CHINESE), f"โจทย์{THAI.replace(' ', '')}ครับ", "\u200b".join(THAI),
        "So, WHO wrote the book about the white whale, and when?",
    ]  # fmt: skip
    clean = [
        "",
        "Yes or no?",
        QUESTION[:55],
        CHINESE[:12],
        THAI[:30],
        "who wrote the book about the white whale and whenever",
    ]
    evals = {
        "en": QUESTION,
        "zh": CHINESE,
        "th": THAI,
        "short": "Who wrote the book about the white whale, and when?",
        "tiny": "Yes or no?",
    }
    assert [own["txt"] for own in docs(leaked + clean).decontaminate(evals)] == clean
    assert '"tiny", have fewer than 8 words' in caplog.text
    assert [own["test_item"] for own in docs(leaked).contaminated(evals)] == ["en"] * 5 + ["zh"] * 2 + ["th"] * 2 + [
        "short"
    ]


def test_naming_more_fields_never_finds_less():
    question = "Which large country lies between Spain and Belgium in western Europe?"
    data = docs([f"Quiz. {question} Think.", f"{question} Answer: France", "France"])
    found = data.contaminated([{"question": question, "answer": "France"}], other_field="question answer")
    assert [own["test_item.txt"] for own in found] == [f"{question} France"] * 2


def test_it_runs_in_a_job_a_loader_and_a_stream_on_any_kind_of_test_set(tmp_path, client):
    chats = [
        {"json": {"turns": [{"role": "user", "content": text}]}, "cls": n}
        for n, text in enumerate(["hello", QUESTION, "bye"])
    ]
    data = smr.from_items(chats).write(tmp_path / "in", **INLINE).dataset
    frame = pd.DataFrame({"key": ["q1"], "question": [QUESTION[:40]], "answer": [QUESTION[40:]]})
    frame.to_csv(tmp_path / "tests.csv", index=False)
    for evals in (frame, tmp_path / "tests.csv", smr.from_table(frame)):
        clean = data.decontaminate(evals, "json.turns", other_field="question answer")
        assert keys(clean) == ["000000000", "000000002"]
    assert clean.write(tmp_path / "out", client=client).filtered_by == {"decontaminate": 1}
    assert clean.write(tmp_path / "out", **INLINE).shards_run == 0
    with pytest.raises(smr.ShardmrError, match="code has changed"):
        data.decontaminate([QUESTION + " Why?"], "json.turns").write(tmp_path / "out", **INLINE)
    labels = clean.decode().select("cls")
    for feed in (labels.loader(1, workers=0, format="numpy"), labels.stream(2, 4, lanes=1, workers=1, format="numpy")):
        assert {int(n) for batch in feed for n in batch["cls"]} == {0, 2}
    for evals, words in (
        ([], "no test item"),
        (["a b"], "none of the 1"),
        (frame, "other_field=.*question, answer"),
        (3, "must be a"),
    ):
        with pytest.raises(smr.ShardmrError, match=words):
            data.decontaminate(evals, "json.turns")


@pytest.mark.parametrize("way", ["path", "function", "column", "rekey", "loader", "command"])
def test_each_cluster_keeps_its_best(tmp_path, way):
    rng = random.Random(0)
    texts = [" ".join(f"w{rng.randrange(10**6)}" for _ in range(40)) for _ in range(9)]
    samples = [{"txt": f"{texts[n % 9]} {n}", "cls": n, "json": {"score": rng.randrange(4)}} for n in range(50)]
    data = smr.from_items(samples, samples_per_shard=8).write(tmp_path / "in", **INLINE).dataset
    against = smr.from_items([{"txt": texts[0]}]).write(tmp_path / "held", **INLINE).dataset
    wanted = sorted(max(range(first, 50, 9), key=lambda n: samples[n]["json"]["score"]) for first in range(1, 9))
    scores = pd.DataFrame({"key": keys(data), "merit": [str(own["json"]["score"] * 5) for own in samples]})
    keep = {"function": lambda own: own["json"]["score"], "column": "merit"}.get(way, "json.score")
    data = data.with_columns(scores) if way == "column" else data.decode()
    kept = data.distinct_near("txt", keep=keep, against=against, rekey=way == "rekey")
    if way == "command":
        cli(
            "dedupe",
            tmp_path / "in",
            "-o",
            tmp_path / "out",
            "--near",
            "-k",
            "txt",
            "--keep",
            keep,
            "--against",
            tmp_path / "held",
            "--client",
            "inline",
        )
    elif way != "loader":
        kept.write(tmp_path / "out", **INLINE)
    found = kept.select("cls").loader(1, workers=0, format="numpy") if way == "loader" else read_tars(tmp_path / "out")
    assert sorted(int(own["cls"][0] if way == "loader" else own["cls"]) for own in found) == wanted
    assert sorted(int(own[0]) for own in data.near_clusters("txt", keep=keep, against=against)[1:]) == wanted


@pytest.mark.parametrize("bad", [float("nan"), "high"])
def test_a_value_that_is_no_number_names_its_sample(bad):
    data = smr.from_items([{"txt": QUESTION, "score": bad}] * 2)
    for use in (lambda: list(data.distinct_near(keep="score")), lambda: data.near_clusters(keep="score")):
        with pytest.raises(smr.ShardmrError, match=r'(?s)"000000000".*needs a number'):
            use()
