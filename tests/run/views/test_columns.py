import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import INLINE, ROOT, keys, start_script, write_tar

import shardmr as smr

JOB = {**INLINE, "pool": 0}
HERE = {"workers": 0, "format": "numpy"}


def scored(folder, counts=(20, 0, 30), size=0):
    """Sample n has the score n / 100, the class n % 3 and a text of n letters."""
    edges = np.cumsum([0, *counts]).tolist()
    for at in range(len(counts)):
        samples = [
            {
                "__key__": f"{n:04d}",
                "cls": b"%d" % (n % 3),
                "txt": b"x" * (n + size),
                "json": b'{"a": {"score": %r}}' % (n / 100),
            }
            for n in range(edges[at], edges[at + 1])
        ]
        write_tar(folder / f"{at}.tar", samples)
    return smr.read(folder)


def numbers(dataset):
    return list(map(int, keys(dataset)))


def loaded(dataset):
    return [int(key) for batch in dataset.loader(4, shuffle=False, drop_last=False, **HERE) for key in batch["__key__"]]


STEPS = {
    "where": (lambda d: d.where(lambda c: c["score"] > 0.07), lambda ns: [n for n in ns if n > 7]),
    "field": (lambda d: d.where(lambda c: c["cls"] != 1), lambda ns: [n for n in ns if n % 3 != 1]),
    "filter": (lambda d: d.filter(lambda s: len(s["txt"]) % 5), lambda ns: [n for n in ns if n % 5]),
    "take": (lambda d: d.take(33), lambda ns: ns[:33]),
    "skip": (lambda d: d.skip(3), lambda ns: ns[3:]),
    "exclude": (lambda d: d.subset(["0021", "0002"], exclude=True), lambda ns: [n for n in ns if n not in (2, 21)]),
    "decode": (lambda d: d.decode(), list),
    "later": (
        lambda d: d.with_columns(n=lambda s: len(s["txt"])).where(lambda c: c["n"] < 45),
        lambda ns: [n for n in ns if n < 45],
    ),
}


@given(st.lists(st.sampled_from(list(STEPS)), max_size=4))
def test_any_steps_keep_the_same_samples_in_every_terminal(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("steps")
    dataset, expected = scored(folder / "in").with_columns(score="json.a.score"), list(range(50))
    for name in names:
        dataset, expected = STEPS[name][0](dataset), STEPS[name][1](expected)
    report = dataset.write(folder / "out", **JOB)
    assert numbers(dataset) == numbers(report.dataset) == loaded(dataset) == expected
    assert report.written == dataset.count() == len(expected) and (report.read == 50 or {"take", "skip"} & {*names})
    table = dataset.to_table().to_pydict()
    assert (table["__key__"], table["score"]) == ([f"{n:04d}" for n in expected], [n / 100 for n in expected])
    assert [row[1] for row in dataset.map(lambda s: {"cls": 0}).to_tuple("cls score")] == table["score"]


def test_ranks_that_start_together_compute_a_column_once_and_new_code_again(tmp_path):
    scored(tmp_path / "in")
    source = """
        def size(sample):
            with open("calls", "a") as calls:
                calls.write(".")
            return len(sample["txt"]) + %d
        print(len(smr.read("in").with_columns(size=size).where(lambda c: c["size"] < 10).loader(1, workers=0)))
    """
    ranks = [start_script(tmp_path, source % 0) for _ in range(2)]
    assert [rank.communicate()[0] for rank in ranks] == ["10\n"] * 2 and len((tmp_path / "calls").read_text()) == 50
    assert start_script(tmp_path, source % 4).communicate()[0] == "6\n"


def test_a_failed_computation_names_the_sample_and_resumes_on_a_cluster(tmp_path, client):
    def size(sample):
        (tmp_path / f"seen-{sample['__key__']}").touch(exist_ok=False)
        return len(sample["txt"])

    data = scored(tmp_path / "in")
    assert smr.read(tmp_path / "in/0.tar").with_columns(size=size).where(lambda c: c["size"] < 5).count() == 5
    with client.as_current():
        assert data.with_columns(size=size).where(lambda c: c["size"] < 25).count() == 25
        with pytest.raises(smr.ShardmrError, match=r'(?s)"00.0" of .*column "b".*"json.a.b" is missing.*only score'):
            data.with_columns(b="json.a.b").to_table()


def test_a_subset_of_remote_shards_keeps_its_columns_in_the_cache_and_fetches_little(tmp_path, web):
    scored(tmp_path, (60,), size=50_000)
    third = smr.read(f"{web.url}/0.tar").where(lambda c: c["cls"] == 0)
    assert third.count() == 20 and not (tmp_path / ".shardmr").exists()
    for read in (numbers, loaded):
        before = web.sent
        assert read(third) == list(range(0, 60, 3)) and web.sent - before < 1.2 * 20 * 53_000


def test_a_column_is_computed_only_for_the_samples_that_are_left(tmp_path):
    data = scored(tmp_path).where(lambda c: c["cls"] > 0).with_columns(inverse=lambda s: 1 / int(s["cls"]))
    assert data.where(lambda c: c["inverse"] == 1).count() == 17


def test_a_function_after_decode_gets_values_and_decodes_only_those_that_it_uses(tmp_path):
    write_tar(tmp_path / "0.tar", [{"__key__": str(n), "cls": b"%d" % n, "jpg": b"broken"} for n in range(3)])
    data = smr.read(tmp_path).decode()
    ways = {
        "a": lambda s: s["cls"] + s.get("cls"),
        "b": lambda s: s.pop("cls") + len(s),
        "c": lambda s: s.copy()["cls"],
    }
    assert [*data.with_columns(**ways).to_table().to_pylist()[2].values()] == ["2", 4, 5, 2]
    for everything in (dict, lambda s: {**s}, lambda s: [*s.values()], lambda s: [*s.items()]):
        with pytest.raises(smr.ShardmrError, match="jpg"):
            len(data.filter(everything).loader(1))


def test_a_changed_shard_gets_new_columns_and_a_changed_subset_a_new_job(tmp_path):
    zeros = scored(tmp_path / "in", (9,)).where(lambda c: c["cls"] == 0)
    assert numbers(zeros.write(tmp_path / "out", **JOB).dataset) == [0, 3, 6]
    assert zeros.write(tmp_path / "out", **JOB).shards_reused == 1
    assert numbers(zeros.subset(["0003"]).write(tmp_path / "out", **JOB).dataset) == [3]
    write_tar(tmp_path / "in/0.tar", [{"__key__": "7", "cls": b"0"}])
    assert numbers(zeros) == [7]


@pytest.mark.parametrize("form", ["csv", "parquet", "frame", "arrow"])
def test_a_table_gives_columns_by_key(tmp_path, form):
    import pandas
    import pyarrow

    frame = pandas.DataFrame({"key": [f"{n:04d}" for n in range(60)], "loss": np.arange(60) / 2, "zip": "007"})[::-1]
    table = {"frame": frame, "arrow": pyarrow.table(frame.to_dict("list"))}.get(form, tmp_path / f"table.{form}")
    if form in ("csv", "parquet"):
        getattr(frame, f"to_{form}")(table, index=False)
    data = scored(tmp_path / "in").with_columns(table).where(lambda c: c["loss"] >= 24)
    assert list(data.to_tuple("__key__ loss zip")) == [("0048", 24.0, "007"), ("0049", 24.5, "007")]
    assert next(iter(data.select("loss").write(tmp_path / "out", **JOB).dataset))["loss"] == 24
    with pytest.raises(smr.ShardmrError, match=r'"loss" has no value for sample "00[02]0"'):
        smr.read(tmp_path / "in").with_columns(frame[:5]).where(lambda c: c["loss"] > 0).count()


def test_written_columns_need_no_second_pass_and_survive_a_copy(tmp_path):
    columns = {"score": "json.a.score", "shape": lambda sample: (1, len(sample["txt"]) % 2)}
    scored(tmp_path / "in").write(tmp_path / "out", columns=columns, **JOB)
    data = smr.read(shutil.copytree(tmp_path / "out", tmp_path / "copy"))
    files = sorted((tmp_path / "copy").rglob("*.columns"))
    assert numbers(data.with_columns(s="json.a.score").where(lambda c: (c["s"] > 0.45) & (c["shape"][:, 1] == 1))) == [
        47,
        49,
    ]
    assert next(iter(data.to_tuple("score shape").loader(2, shuffle=False, **HERE)))[0].tolist() == [0, 0.01]
    assert sorted((tmp_path / "copy").rglob("*.columns")) == files
    with pytest.raises(smr.ShardmrError, match="code has changed"):
        smr.read(tmp_path / "in").write(tmp_path / "out", columns={"score": "cls"}, **JOB)


def test_a_written_column_does_not_hide_a_field_that_a_map_has_changed(tmp_path):
    data = scored(tmp_path / "in").write(tmp_path / "out", columns={"cls": "cls"}, **JOB).dataset
    assert data.map(lambda sample: {"cls": int(sample["cls"] != b"0")}).where(lambda c: c["cls"] == 1).count() == 33


def test_columns_and_a_state_in_their_stored_formats_still_open(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/v2/columns-1", tmp_path / "shards")
    data, saved = smr.read(folder), json.loads((folder / "state-2.json").read_text())
    assert data.to_table().slice(7, 1).to_pylist() == [{"__key__": "07", "w": 3.5, "kind": "b", "n": 7}]
    for options, state, rest in saved:
        loader = data.where(lambda c: c["w"] > 0).loader(**options, **HERE)
        loader.load_state_dict(state)
        assert [batch["__key__"] for batch in loader] == rest


def test_a_split_by_hash_is_disjoint_and_stays_as_shards_are_added(tmp_path):
    def split(counts, **options):
        parts = scored(tmp_path / str(counts), counts).split_by_hash({"train": 0.8, "val": 0.2}, **options)
        return {name: set(numbers(part)) for name, part in parts.items()}

    few, many = split((100,)), split((50, 450))
    assert many["train"] ^ many["val"] == set(range(500)) and 75 < len(many["val"]) < 125
    assert few["val"] == many["val"] & set(range(100)) != split((100,), seed=1)["val"]
    train = smr.read(tmp_path / "(50, 450)").split_by_hash({"val": 0.2, "train": 0.8})["train"]
    halves = [set(numbers(half)) for half in train.split_by_hash({"a": 0.5, "b": 0.5}).values()]
    assert halves[0] ^ halves[1] == many["train"] and 160 < len(halves[0]) < 240


def test_get_gives_one_sample_with_the_draws_of_a_loop(tmp_path):
    data = scored(tmp_path).decode().random_map(lambda sample, rng: {**sample, "draw": rng.random()})
    assert data.get("0031") == list(data)[31]


def test_items_tables_pieces_and_aligned_joins_have_subsets(tmp_path):
    items = smr.from_items([{"cls": n % 3} for n in range(50)], samples_per_shard=7).where(lambda c: c["cls"] == 2)
    assert loaded(items) == list(range(2, 50, 3))
    assert [n for piece in items.split(2, equal=True) for n in loaded(piece)] == list(range(2, 50, 3))
    (tmp_path / "rows.jsonl").write_text('{"n": 1}\n{"n": 5}\n')
    assert [row["n"] for row in smr.from_table(tmp_path / "rows.jsonl").where(lambda c: c["n"] > 2)] == [5]
    data = scored(tmp_path / "in")
    extra = data.map(lambda s: {"n.cls": len(s["txt"])}).write(tmp_path / "extra", **JOB).dataset
    joined = data.join(extra).decode().filter(lambda s: s["n.cls"] > 45).to_tuple("cls n.cls")
    assert [[n.tolist() for n in batch] for batch in joined.loader(4, shuffle=False, **HERE)] == [
        [[1, 2, 0, 1], [46, 47, 48, 49]]
    ]
    assert len(data.join(scored(tmp_path / "other", (21, 0, 29))).loader(5)) == 10  # not aligned, so it is stored


@pytest.mark.parametrize(
    "use, words",
    [
        (lambda d: d.where(lambda c: c["scroe"] > 0).count(), r'"00.0".*no column or field "scroe".*cls, txt, json'),
        (lambda d: d.where(lambda c: c["txt"] > 0).count(), r'sample "0000" "txt" is'),
        (lambda d: d.where(lambda c: c["txt"] != 1).count(), "compares text"),
        (lambda d: list(d.with_columns(cls=lambda s: 7).to_tuple("cls")), "both a field"),
        (lambda d: d.where(lambda c: c["cls"]).count(), "one bool for each"),
        (
            lambda d: d.where(lambda c: c["json.a.score"] > np.median(c["json.a.score"])).count(),
            "judge each sample alone",
        ),
        (lambda d: d.with_columns(x=lambda s: s["txt"] or 1).to_table(), r'"x".*a number for sample "0000".*"0001"'),
        (
            lambda d: d.with_columns(x=lambda s: s["__key__"] < "0020" or "no").to_table(),
            r'"x".*text for sample "0020"',
        ),
        (lambda d: d.subset(["0001", "1"]).count(), 'has the key "1"'),
        (lambda d: d.subset("0001"), "a list of keys"),
        (lambda d: d.get("x"), 'has the key "x"'),
        (lambda d: d.take(3).get("0007"), "not among"),
        (lambda d: d.split_by_hash({"a": 0.5}), "add up to 1"),
        (lambda d: len(d.where(lambda c: c["cls"] > 5).loader(1)), "subset is empty"),
        (lambda d: d.random_map(lambda s, rng: s).filter(bool).loader(1), "is random"),
    ],
)
def test_bad_input_names_the_column_and_the_key(tmp_path, use, words):
    with pytest.raises(smr.ShardmrError, match=f"(?s){words}"):
        use(scored(tmp_path))


def test_an_exclusion_that_matches_no_key_is_an_error():
    data = smr.from_items([{"__key__": key, "cls": 1} for key in "abc"], samples_per_shard=2)
    assert data.subset(["a", "gone"], exclude=True).count() == 2 and data.subset([], exclude=True).count() == 3
    for use in (list, lambda subset: subset.count(), lambda subset: list(subset.loader(1, workers=0))):
        with pytest.raises(smr.ShardmrError, match=r'has the key "a\.jpg"'):
            use(data.subset(["a.jpg"], exclude=True))
