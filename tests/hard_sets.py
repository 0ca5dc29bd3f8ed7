"""Sets of distinct samples that look alike, each with a way to make true copies.

    python tests/hard_sets.py PHOTOS [COUNT]

prints how many distinct ones `distinct_near` drops, and how many copies it finds.
"""

import functools
import io
import itertools
import random
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

import shardmr as smr

LATIN, THAI, KHMER, BURMESE, CHINESE = (0x61, 26), (0xE01, 46), (0x1780, 35), (0x1000, 33), (0x4E00, 2000)


@functools.cache
def vocabulary(script):
    rng, (first, count) = random.Random(0), script
    return ["".join(chr(first + rng.randrange(count)) for _ in range(rng.randint(2, 7))) for _ in range(5000)]


def words(rng, count, script=LATIN):
    """A few are common, as in a language."""
    return [vocabulary(script)[int(5000 ** rng.random()) - 1] for _ in range(count)]


def prompted(length, answer):
    return lambda rng: (words(random.Random(rng.randrange(3)), length) + words(rng, rng.randint(*answer)), LATIN)


def form_letter(rng):
    letter = words(random.Random(1), 150)
    for at in range(10, 150, 25):
        letter[at : at + 1] = rng.choices(vocabulary(LATIN), k=rng.randint(1, 2))
    return letter, LATIN


def unspaced(rng):
    script = rng.choice([THAI, KHMER, BURMESE, CHINESE])
    return words(rng, rng.choice([40, 100, 2000]), script), script


def spelled(text):
    found, script = text
    run = 1 if script is LATIN else 10
    return " ".join("".join(found[at : at + run]) for at in range(0, len(found), run))


def edited(text, rng):
    """One word in a hundred, and at least one, is changed, added or taken out."""
    found = list(text[0])
    for _ in range(len(found) // 100 or 1):
        at = rng.randrange(len(found))
        found[at : at + rng.randint(0, 1)] = words(rng, rng.randint(0, 1), text[1])
    return rng.choice([str, str.upper])(spelled((found, text[1])))


def write(image, place, rng, size, width, colour=0):
    font, line = ImageFont.load_default(size), rng.choices(vocabulary(LATIN), k=width // (2 * size))
    while font.getlength(" ".join(line)) > width:
        line.pop()
    ImageDraw.Draw(image).text(place, " ".join(line), colour, font)


def scanned_page(rng):
    image = Image.new("L", (620, 877), 240)
    for top in range(80, rng.choice([140, 400, 800, 800]), 17):
        write(image, (70, top), rng, 13, 480, 30)
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 4, (877, 620))
    return Image.fromarray(
        (np.asarray(image.filter(ImageFilter.GaussianBlur(0.5))) + noise).clip(0, 255).astype(np.uint8)
    )


def screenshot(rng):
    """The same application, with one to three other lines of text."""
    image, same = Image.new("RGB", (1024, 640), "white"), random.Random(0)
    ImageDraw.Draw(image).rectangle((0, 0, 1024, 48), "#24478f")
    ImageDraw.Draw(image).rectangle((0, 48, 200, 640), "#e4e7ec")
    for top in range(70, 400, 36):
        write(image, (16, top), same, 14, 170, "#333333")
    for top in range(rng.randint(1, 3)):
        write(image, (240, 90 + 26 * top), rng, 14, 500, "#111111")
    return image


def letterboxed(photos):
    def make(rng):
        photo = Image.open(photos.pop()).convert("RGB")
        strip = ImageOps.fit(photo, rng.choice([(256, 90), (256, 144), (110, 256)]))
        return ImageOps.pad(strip, (256, 256), color=rng.choice(["white", "black"]))

    return make


def subtitled(photos):
    """Three frames, each with many other lines."""

    @functools.cache
    def frame(number):
        return ImageOps.fit(Image.open(photos[number]).convert("RGB"), (640, 360))

    def make(rng):
        write(image := frame(rng.randrange(3)).copy(), (170, 310), rng, 22, 300, "white")
        return image

    return make


def questioned():
    """Five questions to a passage."""
    asked = itertools.count()
    return lambda rng: (words(random.Random(next(asked) // 5), 150) + rng.choices(vocabulary(LATIN), k=8), LATIN)


def saved(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, compress_level=1, **options)
    return buffer.getvalue()


def marked(image):
    image = image.copy()
    ImageDraw.Draw(image).text((image.width // 2 - 20, image.height // 2 + 20), "(c) pix", "white")
    return image


def copied(image, rng, edits=()):
    """Recompressed, and mostly resized or lightly edited too."""
    scale = rng.choice([1, 1, 0.5, 0.75, 1.3])
    brighter, harder = (
        lambda own, by=by: by(own).enhance(1.08) for by in (ImageEnhance.Brightness, ImageEnhance.Contrast)
    )
    image = rng.choice([lambda own: own, lambda own: own, brighter, harder, *edits])(image)
    method = rng.choice([Image.Resampling.BILINEAR, Image.Resampling.LANCZOS])
    image = image.resize((int(image.width * scale), int(image.height * scale)), method)
    return saved(image, rng.choice(["JPEG", "WEBP"]), quality=rng.randint(40, 90))


def sets(photos):
    """For each name: the field, and the functions that make a sample, store it, and store a copy of it."""
    text, photo = ("txt", spelled, edited), ("jpg", saved, functools.partial(copied, edits=[marked]))
    return {
        "a shared prompt": (prompted(200, (55, 70)), *text),
        "a long prompt, and short answers": (prompted(300, (10, 30)), *text),
        "questions on a passage": (questioned(), *text),
        "a form letter": (form_letter, *text),
        "scripts without spaces": (unspaced, *text),
        "scanned pages": (scanned_page, "jpg", saved, copied),
        "screenshots": (screenshot, "jpg", saved, copied),
        "subtitled frames": (subtitled(list(photos)), "jpg", saved, copied),
        "letterboxed photos": (letterboxed(list(photos)), *photo),
    }


def tried(entry, count, copies, seed=0):
    """How many of `count` distinct samples are dropped, and how many copies of the first of them are found."""
    (make, field, store, copy), rng, items, later = entry, random.Random(seed), [], []
    for number in range(count):
        items.append({"__key__": f"d{number}", field: store(sample := make(rng))})
        later += [{"__key__": f"c{number}", field: copy(sample, rng)}] if number < copies else []
    dataset = smr.from_items(items + later, samples_per_shard=200).distinct_near(field)
    kept = [sample["__key__"][0] for sample in dataset]
    return count - kept.count("d"), copies - kept.count("c")


if __name__ == "__main__":
    files = sorted(path for path in Path(sys.argv[1]).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    for name, entry in sets(files).items():
        count = min(int((sys.argv[2:] or [2000])[0]), len(files) if "photos" in name else 10**9)
        dropped, found = tried(entry, count, copies := min(count, 500))
        print(
            f"{name}: dropped {dropped} of {count} distinct, found {found / copies:.1%} of {copies} copies", flush=True
        )
