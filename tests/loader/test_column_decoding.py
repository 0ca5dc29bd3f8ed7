import numpy as np
import pytest
from support import INLINE

import shardmr as smr
from shardmr.loader import column_decoding, stored_rows

SHAPES = [(4, 4, 3), (5,), (), (2, 0)]
PIPELINES = [
    lambda data: data.decode(),
    lambda data: data.decode().to_tuple("npy cls __key__"),
    lambda data: data.decode("torch").select("npy"),
    lambda data: data.to_tuple("cls npy"),
    lambda data: data.decode(only="cls").to_tuple("npy;jpg cls"),
]


def plain(batch):
    parts = batch.items() if isinstance(batch, dict) else enumerate(batch)
    return [
        (name, type(own), getattr(own, "dtype", 0), own.tolist() if hasattr(own, "tolist") else own)
        for name, own in parts
    ]


@pytest.mark.parametrize("seed", range(8))
def test_batches_are_the_same_as_sample_by_sample(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    dtypes = [["u1"], ["<f4"], ["?"], ["u1"], ["<f4"], ["<i2"], [">i2"], ["u1", "<f4"]][seed]
    labels = rng.choice([3, 10**18, -1], 24, p=[0.9, 0.05, 0.05])
    shape = SHAPES[seed % 4 * (seed < 7)]
    items = [{"npy": np.asarray(rng.integers(0, 9, shape), rng.choice(dtypes)), "cls": own} for own in labels]
    data = smr.from_items(items).write(tmp_path, **INLINE).dataset

    def batches():
        options = {"workers": 0, "format": ["numpy", "torch"][seed // 4]}
        feeds = (
            own
            for make in PIPELINES
            for own in (make(data).loader(4, **options), make(data).stream(4, 6, lanes=2, **options))
        )
        return [plain(batch) for feed in feeds for batch in feed]

    made, arrays = [], column_decoding._arrays
    monkeypatch.setattr(column_decoding, "_arrays", lambda *given: made.append(own := arrays(*given)) or own)
    quick = batches()
    monkeypatch.setattr(column_decoding, "_TRIES", 0)
    assert quick == batches() and (any(made) or seed == 3 or seed > 5)


def test_a_cut_array_still_names_its_sample(tmp_path):
    data = smr.from_items([{"npy": np.arange(3)}] * 4).write(tmp_path / "a", **INLINE).dataset
    cut = data.map(lambda own: {**own, "npy": own["npy"][: -1 if own["__key__"].endswith("2") else None]})
    with pytest.raises(smr.ShardmrError, match="000000002"):
        list(cut.write(tmp_path / "b", **INLINE).dataset.decode().loader(4, shuffle=False, workers=0))


@pytest.mark.parametrize("seed", range(8))
def test_packed_rows_are_the_same_as_sample_by_sample(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    dtypes = rng.choice(["u2", "i4"], 60, p=[0.97, 0.03] if seed == 7 else [1, 0])
    ids = [rng.integers(1, 99, rng.integers(0, 30 if seed % 2 else 15), own) for own in dtypes]
    data = smr.from_items([{"ids.npy": own, "b.npy": own / 2} for own in ids]).write(tmp_path, **INLINE).dataset
    options = {"split": bool(seed % 2), "eos": [None, 100][seed // 2 % 2], "pad": {"ids.npy": 7}}
    rows = data.pack_sequences(["ids.npy b.npy", "ids.npy"][seed // 4], 16, **options)
    made, pack = [], stored_rows._segments
    monkeypatch.setattr(stored_rows, "_segments", lambda *given: made.append(1) or pack(*given))
    quick = list(map(plain, rows.loader(3, workers=0, drop_last=False)))
    monkeypatch.setattr(stored_rows, "_TRIES", 0)
    assert made and quick == list(map(plain, rows.loader(3, workers=0, drop_last=False)))
