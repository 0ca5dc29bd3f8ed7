"""Each recipe in jobs/ runs, on small inputs."""

import gzip
import re
import runpy
import shutil
import struct

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from support import ROOT, encoded, photo, read_tars, recipe, torchrun, write_tar

import shardmr as smr


def test_resize_images(tmp_path):
    write_tar(
        tmp_path / "in" / "a.tar", [{"__key__": "good", "jpg": encoded(photo())}, {"__key__": "bad", "jpg": b"?"}]
    )
    assert "1 failed" in recipe(
        "resize_images.py", tmp_path / "in", tmp_path / "out", "--size", 30, "--max-failures", 1
    )
    assert [sample["jpg"].shape for sample in smr.read(tmp_path / "out").decode()] == [(30, 40, 3)]


def test_fashion_mnist_learns_from_files_in_its_format(tmp_path):
    for split, count in (("train", 2560), ("t10k", 110)):
        labels = (np.arange(count) % 10).astype(np.uint8)
        images = np.zeros((count, 28, 28), np.uint8)
        images[np.arange(count), 2 * labels + 4] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    out = recipe("fashion_mnist.py", "--data", tmp_path, "--epochs", 2)
    assert float(re.search(r"accuracy ([\d.]+) on 110 ", out)[1]) > 0.9


def labelled_photos(folder):
    for shard, count in enumerate([9, 2, 14]):
        write_tar(
            folder / f"{shard}.tar",
            [{"__key__": f"{shard}-{n}", "jpg": encoded(photo()), "cls": b"1"} for n in range(count)],
        )
    return folder


def test_train_ddp_runs_under_torchrun_and_resumes_on_fewer_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    arguments = [
        labelled_photos(tmp_path / "in"),
        "--classes",
        2,
        "--checkpoint",
        tmp_path / "run.pt",
        "--global-batch",
        4,
    ]

    def run(ranks, epochs):
        launcher = torchrun(tmp_path, ranks)
        return re.findall(
            r"epoch \d: \d+ steps", recipe("train_ddp.py", *arguments, "--epochs", epochs, launcher=launcher)
        )

    assert run(2, 1) == ["epoch 0: 6 steps"]
    assert run(1, 2) == ["epoch 1: 6 steps"]


def test_resize_and_train(tmp_path):
    out = recipe(
        "resize_and_train.py", labelled_photos(tmp_path / "in"), tmp_path / "run", "--classes", 2, "--batch-size", 2
    )
    assert "25 written" in out and "Trained on 2 ranks" in out and (tmp_path / "run/model/checkpoint.pt").exists()


def test_clean_captions(tmp_path):
    images = [encoded(photo(seed=n)) for n in (0, 1, 0, 3, 4)] + [b"broken"]
    write_tar(tmp_path / "in" / "a.tar", [{"__key__": f"00{n}", "jpg": data} for n, data in enumerate(images)])
    rows = [
        "Key;Caption",
        "000;a <b>red</b> fox",
        "001;IMG 0042",
        "002;the same fox",
        "003;fish &amp chips",
        "005;no image",
        "009;no sample",
    ]
    (tmp_path / "captions.csv").write_text("\r\n".join(rows), "utf-16")
    out = recipe(
        "clean_captions.py",
        tmp_path / "in",
        tmp_path / "captions.csv",
        tmp_path / "out",
        "--size",
        30,
        "--max-failure-rate",
        0.5,
    )
    assert "6 read = 2 written + 3 filtered + 1 failed; unmatched in the join: 2, and 1 on" in out
    assert sorted(smr.read(tmp_path / "out").decode().to_tuple("__key__ txt")) == [
        ("000", "a red fox"),
        ("003", "fish & chips"),
    ]


@pytest.mark.skipif(not shutil.which("tesseract"), reason="needs Tesseract")
def test_ocr_pages(tmp_path):
    blank, page = Image.new("L", (600, 150), 255), Image.new("L", (600, 150), 255)
    ImageDraw.Draw(page).text((30, 40), "Every sample counts", 0, ImageFont.load_default(48))
    pages = [{"__key__": key, "png": encoded(image, "PNG")} for key, image in {"a": page, "b": blank}.items()]
    assert "1 written + 1 filtered" in recipe("ocr_pages.py", write_tar(tmp_path / "in.tar", pages), tmp_path / "out")
    assert read_tars(tmp_path / "out")[0]["txt"].strip() == b"Every sample counts"


def test_import_tfrecord(tmp_path):
    from tfrecord.writer import TFRecordWriter

    writer = TFRecordWriter(str(tmp_path / "a.tfrecord"))
    for n in range(3):
        writer.write({"image/encoded": (b"pixels\0", "byte"), "label": (n, "int"), "box": ([0.5, 1], "float")})
    writer.close()
    recipe(
        "import_tfrecord.py",
        tmp_path / "a.tfrecord",
        "-o",
        tmp_path / "out",
        "--field=jpg=image/encoded",
        "--field=cls=label",
    )
    assert read_tars(tmp_path / "out")[2] == {
        "__key__": "00000_0000002",
        "jpg": b"pixels\0",
        "cls": b"2",
        "json": b'{"box": [0.5, 1.0]}',
    }


def test_import_tfrecord_keeps_lists_of_bytes_and_checks_crcs(tmp_path):
    from tfrecord.writer import TFRecordWriter

    writer = TFRecordWriter(str(path := tmp_path / "a.tfrecord"))
    writer.write({"parts": ([b"one\0\0", b"two"], "byte")})
    writer.close()
    samples_of = runpy.run_path(ROOT / "jobs/import_tfrecord.py")["samples_of"]
    assert next(samples_of((0, path, 0), {}))["parts.msgpack"] == [b"one\0\0", b"two"]
    whole = path.read_bytes()
    for damaged in (whole.replace(b"two", b"twO"), whole[:-1]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged or cut at byte 12"):
            list(samples_of((0, path, 0), {}))


def test_import_lmdb(tmp_path):
    import lmdb

    entries = [(b"\xff.%d" % n, b"value %d" % n) for n in range(5)]
    with lmdb.open(str(tmp_path / "db")) as database, database.begin(write=True) as transaction:
        transaction.cursor().putmulti(entries)
    assert "3 shards" in recipe("import_lmdb.py", tmp_path / "db", tmp_path / "out", "--field", "webp", "--samples", 2)
    assert [(sample["key.bin"], sample["webp"]) for sample in read_tars(tmp_path / "out")] == entries


def test_batch_inference_with_the_pretrained_model(tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except Exception as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    recipe("batch_inference.py", labelled_photos(tmp_path / "in"), tmp_path / "out", "--weights", weights)
    labelled = list(smr.read(tmp_path / "out").decode(only="json npy"))
    assert len(labelled) == 25 and labelled[0]["jpg"] == encoded(photo())
    assert labelled[0]["embedding.npy"].shape == (512,) and 0 < sum(labelled[0]["pred.json"]["scores"]) <= 1
