import io
import json
import random

import hard_sets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import INLINE, cli, encoded, keys, photo, read_tars, shard_bytes

import shardmr as smr
from shardmr.ops.near import clusters


def documents(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(f"w{rng.randrange(500)}" for _ in range(rng.randrange(30, 200))) for _ in range(count)]


def with_a_word_changed(text):
    words = text.split()
    words[random.Random(text).randrange(len(words))] = "Other,"
    return "  ".join(words)


def stored(folder, field, values, per_shard=40):
    items = [{"__key__": f"s{n:04d}", field: value} for n, value in enumerate(values)]
    return smr.from_items(items, samples_per_shard=per_shard).write(folder, **INLINE).dataset


def numbers(samples):
    return [int(key[1:]) for key in keys(samples)]


@pytest.fixture
def texts(tmp_path):
    """100 documents, and then a near copy of each."""
    return stored(tmp_path / "in", "txt", [*documents(100), *map(with_a_word_changed, documents(100))])


def test_the_first_of_each_text_stays_on_any_workers_and_partitions(tmp_path, texts, client, monkeypatch):
    report = texts.distinct_near("txt").write(tmp_path / "a", client=client)
    assert read_tars(tmp_path / "a") == read_tars(tmp_path / "in")[:100] and (report.read, report.filtered) == (
        200,
        100,
    )
    assert texts.distinct_near("txt").write(tmp_path / "a", client=client).shards_run == 0
    monkeypatch.setattr(clusters, "_PARTITION_BYTES", 20_000)
    texts.distinct_near("txt").write(tmp_path / "b", **INLINE)
    assert shard_bytes(tmp_path / "a") == shard_bytes(tmp_path / "b") and not list(
        tmp_path.glob("?/.shardmr/shardmr-*")
    )
    assert texts.distinct_near("txt", threshold=1).count() > 170


def test_rescaled_and_recompressed_images_are_found_and_no_others(tmp_path):
    def copy(data, scale):
        image = Image.open(io.BytesIO(data))
        return encoded(image.resize((int(160 * scale), int(120 * scale))), "WEBP" if scale > 1 else "JPEG", quality=50)

    images = [encoded(photo(seed=n)) for n in range(40)] + [encoded(np.full((120, 160), n, np.uint8)) for n in (0, 90)]
    dataset = stored(tmp_path, "jpg", [*images, *(copy(data, 0.5 + n % 2) for n, data in enumerate(images))])
    assert (
        numbers(dataset.distinct_near("jpg")) == numbers(dataset.decode("torch").distinct_near("jpg")) == [*range(42)]
    )


@pytest.mark.parametrize(("dimensions", "threshold"), [(3, 0.99), (16, 0.8), (384, 0.95)])
def test_vectors_cluster_as_a_comparison_of_all_pairs_says(dimensions, threshold):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(100, dimensions))[rng.integers(0, 100, 300)] + rng.normal(0, 0.2, (300, dimensions))
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def count(least):
        kept = []
        for unit in units:
            kept += [unit] * all(unit @ other < least for other in kept)
        return len(kept)

    found = smr.from_items([{"emb.npy": own} for own in vectors]).distinct_near("emb.npy", threshold).count()
    assert count(threshold - 0.002) - 2 <= found <= count(threshold + 0.002) + 2 < 280  # the bands may miss a rare pair


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), min_size=1), st.integers(0, 9))
def test_clusters_are_the_connected_components(edges, cut):
    found, lowest = clusters.Clusters(20), list(range(20))
    for some in filter(None, (edges[:cut], edges[cut:])):
        found.join(*np.array(some).T)
    for pair in edges * 20:
        lowest[pair[0]] = lowest[pair[1]] = min(lowest[pair[0]], lowest[pair[1]])
    assert found.firsts(np.arange(20)).tolist() == lowest


def test_many_copies_take_a_linear_number_of_comparisons(monkeypatch):
    compared, are_near = [], clusters.Bands._are_near
    monkeypatch.setattr(clusters.Bands, "_are_near", lambda *own: compared.append(len(own[2])) or are_near(*own))
    text = documents(1)[0]
    assert smr.from_items([{"txt": f"{text} {n % 2000}"} for n in range(4000)]).distinct_near().count() == 1
    assert 0 < sum(compared) < 10 * 4000


def test_a_loader_and_subsets_follow_it_with_no_copy_and_it_is_computed_once(tmp_path, texts, monkeypatch):
    unique = texts.filter(lambda sample: sample["__key__"] != "s0003").distinct_near("txt")
    batches = unique.to_tuple("__key__").loader(10, workers=0, format="numpy")
    assert sorted(key for (own,) in batches for key in own) == [f"s{n:04d}" for n in (*range(3), *range(4, 100), 103)]
    monkeypatch.setattr(clusters.Bands, "search", None)
    assert sum(part.count() for part in unique.split_by_hash({"a": 0.5, "b": 0.5}).values()) == 100


def test_a_column_can_be_compared(texts):
    vectors = np.random.default_rng(0).normal(size=(7, 32))
    table = {"key": keys(texts), "emb": [vectors[n % 7].tolist() for n in range(200)]}
    later = texts.with_columns(table).where(lambda columns: columns["__key__"] >= "s0050")
    assert numbers(later.distinct_near("emb")) == [*range(50, 57)]


def test_clusters_and_another_dataset(tmp_path, texts):
    assert texts.near_clusters("txt") == [[f"s{n:04d}", f"s{n + 100:04d}"] for n in range(100)]
    held_out = smr.from_items([{"__key__": "eval", "txt": documents(100)[5].upper()}]).write(
        tmp_path / "eval", **INLINE
    )
    expected = [n for n in range(100) if n != 5]
    assert numbers(texts.distinct_near("txt", against=held_out.dataset)) == expected
    flags = ["-k", "txt", "--against", tmp_path / "eval", "--clusters", tmp_path / "c.jsonl", "--client", "inline"]
    cli("dedupe", tmp_path / "in", "-o", tmp_path / "out", "--near", *flags)
    assert numbers(read_tars(tmp_path / "out")) == expected
    assert json.loads((tmp_path / "c.jsonl").read_text().split("\n")[0]) == {
        "first": "eval",
        "others": ["s0005", "s0105"],
    }
    assert "need --near" in cli("dedupe", tmp_path / "in", "-o", tmp_path / "x", *flags, status=2).stderr


def test_it_follows_any_op_and_calls_a_map_once(tmp_path, texts):
    calls = []
    doubled = texts.map(lambda sample: calls.append(1) or sample).flat_map(lambda sample: [{"txt": sample["txt"]}] * 2)
    report = doubled.distinct_near("txt").write(tmp_path / "a", **INLINE)
    assert (report.read, report.added, report.written, len(calls)) == (200, 200, 100, 200)
    assert texts.shuffle_all().distinct_near("txt").count() == texts.take(150).distinct_near("txt").count() == 100


def test_a_bad_sample_is_a_failed_one(tmp_path):
    images = [encoded(photo(seed=n % 3)) for n in range(6)]
    dataset = stored(tmp_path / "in", "jpg", [images[0], b"<html>", *images[1:]]).distinct_near("jpg")
    with pytest.raises(smr.ShardmrError, match=r'"s0001" of .*not an image'):
        dataset.write(tmp_path / "out", **INLINE)
    report = dataset.write(tmp_path / "out", max_failures=1, **INLINE)
    assert numbers(report.dataset) == [0, 2, 3] and report.failures_by_cause == {"not an image": 1}
    with pytest.raises(smr.ShardmrError, match=r'2 numbers for sample "000000000".*3 numbers for sample "000000001"'):
        list(smr.from_items([{"npy": np.ones(2)}, {"npy": np.ones(3)}]).distinct_near("npy"))


def test_it_resumes_from_the_signatures_that_it_has(tmp_path, texts):
    calls = []

    def text_of(sample):
        calls.append(sample["__key__"])
        assert sample["__key__"] != "s0199" or (tmp_path / "go").exists()
        return sample["txt"].decode()

    with pytest.raises(smr.ShardmrError, match="s0199"):
        texts.distinct_near(text_of).write(tmp_path / "out", version=1, **INLINE)
    (tmp_path / "go").touch(), calls.clear()
    assert texts.distinct_near(text_of).write(tmp_path / "out", version=1, **INLINE).written == 100
    assert len(calls) == 40 + 200  # the shard that failed, and then the candidates


def test_words_that_differ_only_in_their_vowel_signs_are_distinct():
    texts = ["वह मेला है", "वह माली है", "दिन", "दान", "वह मेला है!"]
    assert [own["txt"] for own in smr.from_items([{"txt": text} for text in texts]).distinct_near()] == texts[:4]


@pytest.mark.parametrize("name", hard_sets.sets([]))
def test_alike_samples_stay_and_their_copies_go(name):
    photos = [io.BytesIO(encoded(photo(200, 260, seed))) for seed in range(40)]
    entry = hard_sets.sets(photos)[name]
    count, copies = (300, 100) if entry[1] == "txt" else (30, 15)
    dropped, found = hard_sets.tried(entry, count, copies)
    assert dropped == 0 and found >= 0.97 * copies


def test_a_chain_of_edits_does_not_join_texts_that_are_unlike():
    words = [f"w{n}" for n in range(400)]
    texts = [" ".join(words[at : at + 100]) for at in range(0, 300, 5)]
    kept = [texts.index(own["txt"]) for own in smr.from_items([{"txt": text} for text in texts]).distinct_near()]
    assert kept == [*range(0, 60, 3)]  # 10 words on, 0.79 of the runs are shared, and 15 words on 0.699


def test_every_sample_of_the_other_dataset_counts_even_if_it_is_a_duplicate_there():
    texts = [{"txt": " ".join(f"w{n}" for n in range(at, at + 100))} for at in (0, 12, 24)]
    assert smr.from_items(texts[2:]).distinct_near(against=smr.from_items(texts[:2])).count() == 0


def test_bad_rows_do_not_shift_the_candidates(tmp_path):
    lines = [json.dumps({"txt": text}) for text in documents(3)]
    (tmp_path / "a.jsonl").write_text("\n".join(["{", lines[0], "{", lines[1], lines[0], "{}", lines[2], lines[1]]))
    report = smr.from_table(tmp_path / "a.jsonl").distinct_near().write(tmp_path / "out", max_failures=3, **INLINE)
    assert (numbers(report.dataset), report.filtered, report.failed) == ([1, 3, 6], 2, 3)
