import pytest
from support import captions, make_shards

import shardmr as smr

DATASETS = {
    "shards": (lambda folder: smr.read(folder).decode().shuffle(4).prefetch(2), None),
    "items": (lambda _: smr.from_items(captions(range(4))).map_batches(list, 2, format="list"), None),
    "a mix": (lambda folder: smr.mix([smr.read(folder), smr.read(folder)]), None),
    "a piece": (lambda folder: smr.read(folder).split(3)[0], None),
    "a generator": (lambda _: smr.from_generator(captions, [range(4)]), "from start to end"),
    "a pipe": (lambda folder: smr.read(f"pipe:cat {folder}/in-000.tar"), "from start to end"),
    "a table": (lambda folder: smr.from_table(folder / "rows.csv"), "from start to end"),
    "an exchange": (lambda folder: smr.read(folder).shuffle_all(), "stored first"),
    "flat_map": (lambda folder: smr.read(folder).flat_map(list), "number or the order"),
    "flat_map in a mix": (lambda folder: smr.mix([smr.read(folder).flat_map(list)]), "number or the order"),
    "a mix in a mix": (lambda folder: smr.mix([smr.mix([smr.read(folder)])]), "within a mix"),
    "repeat": (lambda folder: smr.read(folder).repeat(2), "counts the epochs"),
}


@pytest.mark.parametrize(("make", "reason"), DATASETS.values(), ids=DATASETS)
def test_explain_says_of_a_loader_what_the_loader_does(tmp_path, make, reason):
    (make_shards(tmp_path, [3, 3]) / "rows.csv").write_text("key,txt\na,b\n")
    dataset = make(tmp_path)
    said = dataset.explain().splitlines()[-1]
    if reason is None:
        assert said == "loader: exact and resumable" and list(dataset.loader(2, workers=0, format="numpy"))
        return
    with pytest.raises(smr.ShardmrError, match=reason) as refusal:
        dataset.loader(2)
    assert said == f"loader: refused. {refusal.value}"
