"""What the candidates share: the per-sample work in Pillow, and a lean tar reader and writer with no checks."""

import io
import math
import os
import random
from pathlib import Path

CORES = len(os.sched_getaffinity(0))


def shards(source):
    return sorted(map(str, Path(source).glob("*.tar")))


def read(path):
    with open(path, "rb", buffering=2**18) as file:
        sample = {}
        while (header := file.read(512))[0]:
            size = int(header[124:135], 8)
            data = file.read(size)
            file.read(-size % 512)
            if header[156] == ord("0"):
                key, _, field = header[:100].rstrip(b"\0").decode().partition(".")
                if sample and key != sample["__key__"]:
                    yield sample
                    sample = {}
                sample["__key__"], sample[field] = key, data
        yield sample


def write(path, samples):
    rest = b"0" + bytes(100) + b"ustar\x0000"
    with open(path, "wb", buffering=2**18) as file:
        for sample in samples:
            key = sample.pop("__key__")
            for field, data in sample.items():
                start = (
                    f"{key}.{field}".encode().ljust(100, b"\0") + b"0000644\0" * 3 + b"%011o\0" % len(data) + bytes(12)
                )
                file.write((start + b"%06o\0 " % (sum(start) + 256 + sum(rest)) + rest).ljust(512, b"\0"))
                file.write(data + bytes(-len(data) % 512))
        file.write(bytes(1024))


def upper(sample):
    sample["txt"] = sample["txt"].decode().upper().encode()
    return sample


def open_rgb(data, at_least=None):
    from PIL import Image

    image = Image.open(io.BytesIO(data))
    if at_least:
        image.draft("RGB", at_least)
    return image if image.mode == "RGB" else image.convert("RGB")


def shrink(sample):
    """The resize workload in Pillow, with its scaled JPEG decoding."""
    from PIL import Image

    small = open_rgb(sample["jpg"], (256, 256)).resize((256, 256), Image.Resampling.BICUBIC)
    small.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return {"__key__": sample["__key__"], "jpg": buffer.getvalue(), "cls": sample["cls"]}


def random_box(width, height):
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        aspect = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            return left, top, left + w, top + h
    return 0, 0, width, height


def augment(sample):
    """The load workload in Pillow."""
    import numpy as np
    from PIL import Image

    image = open_rgb(sample["jpg"])
    image = image.resize((224, 224), Image.Resampling.BILINEAR, box=random_box(*image.size))
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.asarray(image), int(sample["cls"])


def shuffled(paths, buffer=1000):
    held = []
    for path in random.sample(paths, len(paths)):
        for sample in read(path):
            held.append(sample)
            if len(held) == buffer:
                yield held.pop(random.randrange(buffer))
    yield from held
