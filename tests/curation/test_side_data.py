"""`join(replace=True)`, which feeds training from side data and copies no sample."""

import itertools
import random

import pandas as pd
import pytest
from support import INLINE, keys, make_shards, read_tars

import shardmr as smr

NUMPY = {"workers": 0, "format": "numpy"}


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmr.run.stored.Stored._made", lambda _: pytest.fail("the samples were copied"))
    return smr.read(make_shards(tmp_path / "in", [12, 20, 8]))


def side_of(kind, folder, numbers, word="new"):
    rows = [{"__key__": f"s{n:05d}", "txt": f"{word} {n}"} for n in numbers]
    frame = pd.DataFrame(rows).rename(columns={"__key__": "key"})
    if kind == "csv":
        frame.to_csv(folder / "side.csv", index=False)
    elif kind != "frame":
        write = getattr(smr.from_items(rows, samples_per_shard=7), "write" if kind == "shards" else "write_table")
        write(folder / "side", **INLINE)
    return frame if kind == "frame" else folder / ("side.csv" if kind == "csv" else "side")


def pairs(batches):
    return [(int(n), text) for batch in batches for n, text in zip(batch["cls"], batch["txt"], strict=True)]


@pytest.mark.parametrize("how", ["left", "inner"])
@pytest.mark.parametrize("kind", ["csv", "parquet", "shards", "frame"])
def test_every_terminal_gets_the_other_sides_fields(tmp_path, data, kind, how):
    numbers = random.Random(kind).sample(range(50), 30)
    joined = data.join(side_of(kind, tmp_path, numbers), how, replace=True)
    wanted = [(n, f"{'new' if n in numbers else 'caption'} {n}") for n in range(40) if how == "left" or n in numbers]
    assert [(own["cls"], own["txt"]) for own in joined.decode()] == wanted
    assert sorted(pairs(joined.decode().loader(4, drop_last=False, **NUMPY))) == wanted
    assert sorted(set(pairs(joined.decode().stream(8, 40, lanes=2, **NUMPY)))) == wanted
    report = joined.write(tmp_path / "out", **INLINE)
    assert [(int(own["cls"]), own["txt"].decode()) for own in read_tars(tmp_path / "out")] == wanted
    assert report.unmatched == len(set(range(40)) - set(numbers))
    assert joined.decode().get(f"s{wanted[3][0]:05d}")["txt"] == wanted[3][1]


def test_the_order_the_draws_and_the_state_are_those_without_the_join(tmp_path, data, client):
    noisy = data.decode().random_map(lambda own, rng: {**own, "noise": int(rng.integers(10**6))})
    joined = noisy.join(side_of("csv", tmp_path, range(0, 40, 2)), "left", replace=True).select("cls txt noise")
    plain = noisy.loader(4, **NUMPY)
    list(itertools.islice(plain, 3))
    state, rest = plain.state_dict(), [batch["noise"].tolist() for batch in plain]
    for workers in (1, client):
        (loader := joined.loader(4, workers=workers, format="numpy")).load_state_dict(state)
        batches = list(loader)
        assert [batch["noise"].tolist() for batch in batches] == rest
        assert all(text.startswith("caption" if n % 2 else "new") for n, text in pairs(batches))


def test_edited_side_data_is_never_read_from_an_earlier_index(tmp_path, data):
    for word in ("first", "second"):
        joined = data.join(side_of("csv", tmp_path, [3], word), "left", replace=True).decode()
        assert keys(joined.where(lambda columns, word=word: columns["txt"] == f"{word} 3")) == ["s00003"]
        assert pairs(joined.filter(lambda own: own["cls"] == 3).loader(1, **NUMPY)) == [(3, f"{word} 3")]
        (tmp_path / "word").write_text(word)
        made = smr.from_table(tmp_path / "side.csv").map(lambda row: {"txt": (tmp_path / "word").read_text() * 2})
        assert [own["txt"] for own in data.join(made, replace=True)] == [word * 2]


def test_joins_chain_and_mix_and_go_by_other_keys(tmp_path, data):
    by_class = pd.DataFrame({"n": [1.0, 2.0], "name": ["one", "two"]})
    joined = data.join(side_of("csv", tmp_path, [1]), "left", replace=True).join(
        by_class, key="cls", other_key="n", replace=True
    )
    mixed = smr.mix([joined.decode().select("cls txt"), data.decode().subset(["s00030"])], until="all")
    for feed in (mixed.loader(1, **NUMPY), mixed.stream(4, 8, lanes=1, **NUMPY)):
        assert set(pairs(feed)) == {(1, "new 1"), (2, "caption 2"), (30, "caption 30")}
    others = data.join(side_of("csv", tmp_path, range(1, 40)), "anti").decode()
    assert set(pairs(others.stream(2, 3, lanes=1, **NUMPY))) == {(0, "caption 0")}


def test_a_key_that_comes_twice_is_refused_and_keys_that_never_match_are_told(tmp_path, data, caplog):
    joined = data.join(side_of("csv", tmp_path, [1, 7, 2, 7]), "left", replace=True)
    for use in (
        list,
        lambda own: own.loader(2, on_error="replace"),
        lambda own: own.stream(2),
        lambda own: own.write(tmp_path / "out", **INLINE),
    ):
        with pytest.raises(smr.ShardmrError, match=r'side.csv.* "s00007" more than once'):
            use(joined)
    assert not list((tmp_path / "out").glob("*.tar"))
    list(data.join(pd.DataFrame({"key": ["7"], "txt": ["x"]}), "left", replace=True).loader(4, **NUMPY))
    assert "matched none" in caplog.text
    none = data.join(pd.DataFrame({"key": ["7"], "txt": ["x"]}), replace=True)
    for use in (list, lambda own: next(iter(own.stream(2, **NUMPY))), lambda own: list(own.loader(2, **NUMPY))):
        with pytest.raises(smr.ShardmrError, match=r"matched none of its samples|a join's keys"):
            use(none)
    with pytest.raises(smr.ShardmrError, match="no column of keys"):
        data.join(pd.DataFrame({"txt": ["x"]}), "left", replace=True).loader(4)
