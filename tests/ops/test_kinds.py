"""A value keeps its kind, whatever it is called later."""

import functools
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import INLINE, encoded, photo

import shardmr as smr
from shardmr.device import Normalize
from shardmr.image import CenterCrop, RandomHorizontalFlip, Resize

POSE = np.arange(5 * 17 * 3, dtype="f4").reshape(5, 17, 3)
PIXELS = photo(8, 12)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def first_batch(dataset, size=2, **options):
    return next(iter(dataset.loader(size, shuffle=False, **{"workers": 0, **options})))


@pytest.fixture(params=["decoded", "in memory"])
def both(request):
    sample = {"png": PIXELS, "pose.npy": POSE}
    if request.param == "in memory":
        return smr.from_items([sample] * 2)
    return smr.from_items([{"png": encoded(PIXELS, "PNG"), "pose.npy": npy(POSE)}] * 2).decode()


def in_place(sample):
    sample["pose"], sample["image"] = sample.pop("pose.npy"), sample.pop("png")
    return sample


RENAMINGS = {
    "rename": lambda d: d.rename(image="png", pose="pose.npy").to_tuple("image pose"),
    "swapped names": lambda d: d.rename(x="png", jpg="pose.npy").to_tuple("x jpg"),
    "map": lambda d: d.map(lambda s: (s["png"], s["pose.npy"])),
    "map in place": lambda d: d.map(in_place).to_tuple("image pose"),
    "flat_map and cache": lambda d: d.flat_map(lambda s: [(s["png"], s["pose.npy"])]).fully_executed(),
    "reordered": lambda d: d.to_tuple("pose.npy png").map(lambda t: t[::-1]),
    "reordered and computed": lambda d: d.to_tuple("pose.npy png").map(lambda t: (t[1] + 0, t[0] * 1)),
    "computed under its name": lambda d: (
        d.map(in_place).map(lambda s: {**s, "pose": s["pose"] * 1}).to_tuple("image pose")
    ),
    "a tensor": lambda d: d.map(lambda s: (s["png"], torch.from_numpy(s["pose.npy"][:]))),
    "map_batches": lambda d: d.map_batches(lambda b: (b["png"], b["pose.npy"]), 2, format="torch"),
}


@pytest.mark.parametrize("name", RENAMINGS)
def test_a_pose_is_no_image_whatever_it_is_called(both, name, caplog):
    images, poses = first_batch(RENAMINGS[name](both), device="cpu", on_device=[Normalize(0, 1)])
    assert np.array_equal(poses[1], POSE) and np.allclose(images[1].permute(1, 2, 0), PIXELS / 255)
    assert not caplog.text


def test_kinds_cross_processes_exchanges_and_caches(both, client, tmp_path):
    renamed = both.map(in_place)
    loaded = [first_batch(renamed, workers=each) for each in (1, client)] + [first_batch(renamed.cache(tmp_path))]
    ways = (
        both.map(in_place, 1, processes=True),
        renamed.window(client=client).shuffle(),
        renamed.cache().repeat(2).skip(2),
    )
    for batch in [*loaded, *(next(iter(way.batch(2, format="torch"))) for way in ways)]:
        assert (batch["image"].shape, batch["pose"].shape) == ((2, 3, 8, 12), (2, 5, 17, 3))


def test_an_unknown_value_keeps_its_axes_unless_it_is_uint8_or_named_as_an_image():
    dataset = smr.range(4).map(lambda n: {"a": POSE, "b": PIXELS, "t": torch.ones(3, 4, 5)})
    for form, image in {"torch": (2, 3, 8, 12), "numpy": (2, 8, 12, 3)}.items():
        for batch in (first_batch(dataset, format=form), next(iter(dataset.batch(2, format=form)))):
            assert [tuple(batch[name].shape) for name in "abt"] == [(2, 5, 17, 3), image, (2, 3, 4, 5)]
    named, none = first_batch(dataset, images="b"), first_batch(dataset.to_tuple("a b"), images=[])
    assert (named["a"].shape, named["b"].shape, none[1].shape) == ((2, 5, 17, 3), (2, 3, 8, 12), (2, 8, 12, 3))
    arrays = smr.from_items([{"npy": PIXELS, "cls": 1}] * 2).to_tuple("cls npy")
    assert first_batch(arrays, images="npy")[1].shape == first_batch(arrays, images=[1])[1].shape == (2, 3, 8, 12)
    with pytest.raises(smr.ShardmrError, match="'c' was named as an image"):
        first_batch(dataset, images="c")


def same(a, b):
    if isinstance(a, dict):
        return all(same(a[key], b[key]) for key in a if key != "__url__")
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    if hasattr(a, "shape"):
        return tuple(a.shape) == tuple(np.shape(b)) and np.array_equal(a, b)
    return a == b


SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 5]), min_size=1, max_size=4)
ARRAYS = st.builds(
    lambda shape, dtype, wrap: wrap(np.arange(np.prod(shape)).reshape(shape).astype(dtype)),
    SHAPES, st.sampled_from(["u1", "i8", "f4", "?"]), st.sampled_from([np.asarray, torch.from_numpy]),
)  # fmt: skip
VALUES = st.recursive(
    ARRAYS | st.integers(-9, 2**70) | st.text(max_size=3) | st.binary(max_size=3) | st.none() | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner, inner) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
KEEPERS = {
    "map": lambda d, _: d.map(dict),
    "rename": lambda d, name: d.rename({name: "other"}).rename({"other": name}),
    "tuple": lambda d, name: d.to_tuple("__key__", name).map(lambda t: {"__key__": t[0], name: t[1]}),
    "numpy batches": lambda d, _: d.map_batches(dict, 2),
    "torch batches": lambda d, _: d.map_batches(dict, 3, format="torch"),
    "lists": lambda d, _: d.map_batches(list, 2, format="list"),
    "batch": lambda d, _: d.batch(2).unbatch(),
    "torch batch": lambda d, _: d.batch(2, format="torch").map(dict).unbatch(),
    "filter": lambda d, _: d.filter(bool),
    "cache": lambda d, _: d.fully_executed(),
}


@given(VALUES, st.sampled_from(["x", "x.npy", "pyd"]), st.lists(st.sampled_from(list(KEEPERS)), max_size=4), st.data())
def test_any_value_comes_out_equal_through_ops_that_keep_structure(tmp_path_factory, value, name, steps, data):
    dataset = smr.from_items([{name: value}] * 3)
    dataset = functools.reduce(lambda done, step: KEEPERS[step](done, name), steps, dataset)
    terminal = data.draw(st.sampled_from(["loop", "write", "cache", "loader"]))
    if terminal == "write":
        stored = dataset.map(lambda s: {"pyd": s[name]}).write(tmp_path_factory.mktemp("out"), **INLINE).dataset
        found = [pickle.loads(sample["pyd"]) for sample in stored]
    elif terminal == "loader":
        batch = first_batch(dataset.fully_executed(), 3, format="numpy", images=[])
        found = [sample[name] for sample in smr.from_items([batch]).unbatch()]
    else:
        found = [s[name] for s in (dataset.cache(tmp_path_factory.mktemp("cache")) if terminal == "cache" else dataset)]
    assert same([value] * 3, found)


@pytest.mark.parametrize("decoder", ["pil", "pill", "pilrgba", "l8", "l", "rgb", "rgba8", "torch", "torchl8", "raw"])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "I;16"])
def test_decode_gives_the_same_after_an_image_op_as_alone(decoder, mode):
    alpha = np.dstack([PIXELS, PIXELS[..., 0]])
    image = (
        Image.fromarray(PIXELS[..., 0].astype("u2") * 257) if mode == "I;16" else Image.fromarray(alpha).convert(mode)
    )
    dataset = smr.from_items([{"png": encoded(image, "PNG")}])
    ((alone,),) = dataset.decode(decoder).to_tuple("png")
    for op in (CenterCrop((8, 12)), Resize((8, 12)), RandomHorizontalFlip(0)):
        ((after,),) = dataset.map(op).shuffle(2).decode(decoder).to_tuple("png")
        assert isinstance(alone, Image.Image if "pil" in decoder else type(after)) and isinstance(
            after, Image.Image
        ) == ("pil" in decoder)
        assert np.asarray(after).dtype == np.asarray(alone).dtype and np.array_equal(after, alone)


def test_bfloat16_is_batched_cached_and_written(tmp_path):
    values = torch.tensor([[1.5, -2e30]], dtype=torch.bfloat16)
    dataset = smr.from_items([{"npy": values}] * 2)
    for batch in (
        first_batch(dataset),
        first_batch(dataset.cache(tmp_path / "cache")),
        next(iter(dataset.batch(2, format="torch"))),
    ):
        assert batch["npy"].dtype == torch.bfloat16 and torch.equal(batch["npy"][1], values)
    assert next(iter(dataset.write(tmp_path / "out", **INLINE).dataset.decode()))["npy"].tolist() == values.tolist()


def test_a_json_field_that_changes_form_is_an_error_to_use():
    dataset = smr.from_items([{"json": {"a": 1, "b": 2} if n == 3 else {"a": 1}, "cls": n} for n in range(4)])
    for make in (lambda data: data.loader(2, workers=0, shuffle=False), lambda data: data.batch(2)):
        assert [batch["cls"].tolist() for batch in make(dataset)] == [[0, 1], [2, 3]]
        for data, step in ((dataset, "json"), (dataset.to_tuple("json"), 0)):
            with pytest.raises(smr.ShardmrError, match="is a dict in one batch and a list in another"):
                [batch[step] for batch in make(data)]
    assert list(dataset.map_batches(lambda batch: {**batch}, 2)) == list(dataset)


@pytest.mark.parametrize("name", ["jp2", "j2k", "tga", "qoi", "pcx", "sgi", "ico", "dib", "pnm", "apng"])
def test_pillows_other_lossless_formats_are_images(name, tmp_path):
    stored = smr.from_items([{name: PIXELS}]).write(tmp_path, **INLINE).dataset
    assert np.array_equal(next(iter(stored.decode()))[name], PIXELS)
    assert next(iter(stored.map(CenterCrop(4))))[name].shape == (4, 4, 3)


def test_own_decoders_and_pickled_arrays():
    dataset = smr.from_items([{"a.flac": b"\1\2", "npy": npy(np.array([{}], object)), "cls": b"3"}])
    (sample,) = dataset.decode(codecs={".FLAC": list, "cls": bytes.decode}, allow_pickle=True)
    assert (sample["a.flac"], sample["npy"].tolist(), sample["cls"]) == ([1, 2], [{}], "3")
    with pytest.raises(smr.ShardmrError, match="allow_pickle=True"):
        list(dataset.decode())


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda d: d.batched(2), 'format="torch"'),
        (lambda d: next(iter(torch.utils.data.DataLoader(d))), "to_torch"),
        (lambda d: d.shuffle(9).loader(2, shuffle=False), "Leave shuffle"),
        (lambda d: d.decode(len), "codecs="),
        (lambda d: d.decode("pil", len), "codecs="),
        (lambda d: d.decode(handler=len), "max_failures"),
        (lambda d: d.map(dict, handler=len), "max_failures"),
        (lambda d: d.rename(a="b", keep=False), "select"),
        (lambda _: smr.TarWriter(io.BytesIO(), compress=True), r"\.tar\.gz"),
        (lambda _: smr.TarWriter(io.BytesIO(), encoder=False), "extensions"),
        (lambda _: smr.ShardWriter("%d.tar", verbose=0), "post="),
    ],
)
def test_a_call_written_for_webdataset_names_the_way_out(call, words):
    dataset = smr.from_items([{"b": 1}])
    with pytest.raises((smr.ShardmrError, AttributeError), match=words):
        call(dataset)
    assert dataset and not hasattr(dataset, "__len__") and len(list(dataset.rename(keep="b"))) == 1
