import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import INLINE, cli

import shardmr as smr
from shardmr.viewing import numbers

SCORES = np.random.default_rng(0).normal(size=300)


@pytest.fixture
def stored(tmp_path):
    items = [{"cls": n % 3, "json": {"score": own, "lang": "<b>" if n % 4 else "en"}} for n, own in enumerate(SCORES)]
    columns = {
        "shape": lambda sample: (sample["cls"], 7),
        "half": lambda sample: sample["cls"] / 2 if sample["cls"] else np.nan,
    }
    return smr.from_items(items, samples_per_shard=70).write(tmp_path, columns=columns, **INLINE).dataset


def test_a_description_agrees_with_numpy(stored):
    found = stored.describe("json.score", "cls", "json.lang")
    score, (counts, edges) = found["json.score"], np.histogram(SCORES, 20)
    assert [*score["quantiles"].values()] == np.quantile(SCORES, [*score["quantiles"]]).tolist()
    assert (score["count"], score["mean"], score["std"]) == pytest.approx((300, SCORES.mean(), SCORES.std()))
    assert score["histogram"] == {"edges": edges.tolist(), "counts": counts.tolist()}
    assert found["cls"]["histogram"]["counts"] == [100] * 3 and found["json.lang"]["values"] == {"<b>": 225, "en": 75}
    assert "225  ####" in repr(found) and "&lt;b&gt;" in found._repr_html_() and found._repr_html_().count("<svg") == 2


def test_by_default_it_is_of_all_the_columns_of_a_subset(stored):
    found = stored.where(lambda columns: columns["cls"] < 2).describe()
    assert [*found] == ["shape[0]", "shape[1]", "half"] and (found["half"]["count"], found["half"]["not_finite"]) == (
        100,
        100,
    )
    assert [*smr.from_items([{"cls": 1, "txt": "a"}]).describe()] == ["cls"]
    with pytest.raises(smr.ShardmrError, match='no column or field "nothing"'):
        stored.describe("nothing")


def test_stats_describes_numbers_and_columns_alike(stored, tmp_path):
    found = json.loads(cli("stats", tmp_path, "--json", "--client", "inline").stdout)["numbers"]
    expected = json.loads(json.dumps(stored.describe("json.score shape half")))
    assert [*found] == [*expected] and all(
        found[name]["histogram"] == own["histogram"] for name, own in expected.items()
    )


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=5), st.integers(0, 9))
def test_past_its_memory_a_summary_stays_close(sizes, seed):
    pieces, whole = (
        [np.random.default_rng(seed + at).exponential(size=size + 1) for at, size in enumerate(sizes)],
        numbers.Numbers(),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numbers, "_EXACT", 256)
        for piece in pieces:
            (own := numbers.Numbers()).extend(piece)
            whole.absorb(own)
    found, values = whole.summary(), np.concatenate(pieces)
    assert (found["count"], found["min"], found["max"]) == (len(values), values.min(), values.max())
    assert all(abs((values <= own).mean() - at) <= 0.02 + 1 / len(values) for at, own in found["quantiles"].items())


def test_missing_and_extreme_values_are_counted_apart():
    rows = [{"n": 1, "t": "a"}, {"n": None, "t": None}, {}, {"n": 3, "t": "a"}, {"n": -1e308}, {"n": 1e308}]
    found = smr.from_items([{"json": row} for row in rows], samples_per_shard=1).describe("json.n json.t")
    assert (found["json.n"]["mean"], found["json.n"]["not_finite"], found["json.t"]["values"]) == (
        2,
        4,
        {"": 4, "a": 2},
    )
