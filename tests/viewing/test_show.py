import io
import shutil
import subprocess

import numpy as np
import pytest
from media_files import movie, sound, tone
from PIL import Image
from support import INLINE, cli, encoded, fits_a_phone, write_tar

import shardmr as smr
from shardmr.viewing import contact_sheet

HOSTILE = "</figure><img src=x onerror=document.title='ran'>"
GREY = encoded(np.full((160, 320, 3), 128, np.uint8), "PNG")


def picture(grid):
    return np.asarray(next(part.picture for part in grid._tiles[0].parts if part.picture)).astype(int)


def test_a_saved_grid_plays_its_media_and_keeps_text_as_text(tmp_path, page):
    movie(tmp_path / "a.mp4"), movie(tmp_path / "a.avi", codec="mpeg4")
    samples = [
        {"__key__": "a", "png": GREY, "txt": HOSTILE.encode(), "bad.jpg": b"?"},
        {"__key__": "b", "wav": sound(tone(2)), "aiff": sound(tone(1), format="AIFF")},
        {"__key__": "c", **{kind: (tmp_path / f"a.{kind}").read_bytes() for kind in ("mp4", "avi")}},
    ]
    (grid := smr.read(write_tar(tmp_path / "a.tar", samples)).show()).save(tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    assert (
        HOSTILE in page.inner_text("main") and "cannot be decoded" in page.inner_text("main") and page.title() != "ran"
    )
    play = "all => Promise.all(all.map(own => (own.muted = true) && own.play().then(() => Math.round(own.duration))))"
    assert page.locator("audio").evaluate_all(play) == [2, 1] and page.locator("video").evaluate_all(play)[0] > 0
    assert page.locator("img").evaluate_all("all => all.map(own => own.naturalWidth > 0)") == [True] * 4
    assert fits_a_phone(page) and grid._repr_html_().count("<figure") == 3 and "3 samples" in repr(grid)
    page.emulate_media(color_scheme="dark")
    assert Image.open(io.BytesIO(page.screenshot())).convert("L").getpixel((2, 2)) < 50


def test_masks_and_boxes_are_drawn_where_they_are_also_after_an_op():
    mask = np.zeros((160, 320), np.uint8)
    mask[:, :80] = 3
    sample = {"png": GREY, "m.png": encoded(mask, "PNG"), "b.npy": np.array([[200, 40, 280, 120]])}
    named, dataset = {"masks": "m.png", "boxes": "b.npy"}, smr.from_items([sample])
    drawn = picture(dataset.show(**named)) != 128
    assert (
        drawn[:, :80].any(axis=2).all()
        and not drawn[:, 82:198].any()
        and drawn[80, 201].any()
        and not drawn[80, 240].any()
    )
    flipped = dataset.map(smr.image.RandomHorizontalFlip(1, field="png", **named)).decode("torch")
    for own in (flipped, flipped.to_tuple("png m.png b.npy")):
        assert ((abs(picture(own.show()) - 128) > 1).any(axis=2)[:, ::-1] != drawn.any(axis=2)).mean() < 0.01
    assert (
        picture(dataset.rename({"m.png": "seg.png", "b.npy": "boxes.npy"}).show()) == picture(dataset.show(**named))
    ).all()


def test_a_batch_is_shown_as_its_samples_and_a_decoded_mask_as_a_mask():
    dataset = smr.from_items([{"png": GREY, "seg.png": encoded(np.eye(160, 320, dtype="u1"), "PNG")}] * 2)
    for decoded in (dataset.decode(), dataset.decode("torch"), dataset.decode().batch(2, format="torch")):
        assert len(decoded.show()._tiles) == 2 and abs(picture(decoded.show()) - picture(dataset.show())).max() <= 1


def test_decoded_audio_and_clips_play(tmp_path):
    movie(tmp_path / "a.mp4")
    dataset = smr.from_items([{"mp4": (tmp_path / "a.mp4").read_bytes(), "flac": sound(tone(), format="FLAC")}])
    clip, audio = dataset.map(smr.video.Clip(5)).map(smr.audio.Decode()).show()._tiles[0].parts
    assert Image.open(io.BytesIO(clip.played[1])).n_frames == 5 and audio.played[1][:4] == b"RIFF"


def test_labels_are_fields_paths_columns_or_a_function(tmp_path):
    items = [{"png": GREY, "cls": n, "json": {"score": n / 4}, "txt": "long"} for n in range(4)]
    stored = (
        smr.from_items(items).write(tmp_path, columns={"twice": lambda sample: 2 * sample["cls"]}, **INLINE).dataset
    )
    assert repr(stored.show(2, "cls json.score twice")).endswith("png: an image  cls: 1  json.score: 0.25  twice: 2")
    assert repr(stored.decode().show(1, lambda sample: "zero")).endswith("zero")
    for wrong, words in (
        ({"labels": "class"}, "only png, cls"),
        ({"n": 5000}, "browse"),
        ({"masks": {1: 2}}, "names of"),
    ):
        with pytest.raises(smr.ShardmrError, match=words):
            stored.show(**wrong)


def test_a_sheet_draws_accents_and_tells_long_keys_apart(tmp_path):
    def sheet(*pairs):
        write_tar(tmp_path / "a.tar", [{"__key__": key, "png": GREY, "txt": label.encode()} for key, label in pairs])
        cli("show", tmp_path / "a.tar", "--sheet", tmp_path / "a.png")
        pixels = np.asarray(Image.open(tmp_path / "a.png"))
        return [pixels[:, 10 + 170 * at : 170 + 170 * at].tobytes() for at in range(len(pairs))]

    assert len(set(sheet(*((f"{'folder/' * 12}{n}{'_x' * 40}", "") for n in range(8))))) == 8
    assert len({sheet(("a", label))[0] for label in ("Café", "Cafè", "Caf猫")}) == 3
    assert [text for text, _ in contact_sheet._lines("Café", 1)] == ["Café"]


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0)])
@pytest.mark.parametrize("planes", [1, 2, 3, 5])
def test_a_mask_with_a_plane_for_each_object_is_drawn_with_the_planes_first_or_last(axes, planes):
    mask = np.zeros((planes, 160, 320), np.uint8)
    mask[-1, :, :80] = 1
    drawn = (picture(smr.from_items([{"png": GREY, "mask.npy": mask.transpose(axes)}]).show()) != 128).any(axis=2)
    assert drawn[:, :80].all() and not drawn[:, 82:].any()


def test_the_photo_is_drawn_on_whatever_the_order_of_the_fields_and_a_gif_is_no_mask():
    mask = Image.fromarray(np.eye(160, 320, dtype="u1")).convert("P")
    mask.save(labels := io.BytesIO(), "PNG"), mask.save(gif := io.BytesIO(), "GIF")
    first, last = {"a.png": labels.getvalue(), "png": GREY}, {"png": GREY, "z.png": labels.getvalue()}
    first, last = (picture(smr.from_items([own]).show()) for own in (first, last))
    assert (first == last).all() and 0 < (first != 128).mean() < 0.02
    photo, other = smr.from_items([{"png": GREY, "gif": gif.getvalue()}]).show()._tiles[0].parts
    assert (np.asarray(photo.picture) == 128).all() and other.picture


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("boxes.npy", [[10, 10, 50, 50], [200, 100, 30, 20], [400, 0, 500, 9]], "2 of 3 are not drawn"),
        ("boxes.npy", [[0.1, 0.1, 0.5, 0.5]], "from 0 to 1"),
        ("boxes.npy", [[1, 2, 30, 40, 0.9]], "rows of x1, y1, x2, y2"),
        ("mask.npy", np.ones((8, 9), int), "it is 9 x 8"),
    ],
)
def test_what_cannot_be_drawn_on_the_image_has_a_note(name, value, words):
    assert words in smr.from_items([{"png": GREY, name: np.array(value)}]).show()._repr_html_()


@pytest.mark.skipif(not shutil.which("tesseract"), reason="needs Tesseract")
def test_sheets_of_text_labels_and_histograms_can_be_read(tmp_path):
    def read(name):
        image = (image := Image.open(tmp_path / name)).crop((0, 0, 176, image.height))  # without the bars
        image.resize((3 * image.width, 3 * image.height)).save(tmp_path / "large.png")
        return subprocess.check_output(["tesseract", tmp_path / "large.png", "-", "--psm", "6"], text=True)

    write_tar(tmp_path / "a.tar", [{"__key__": "a", "txt": b"The quick brown fox"}])
    cli("show", tmp_path / "a.tar", "--sheet", tmp_path / "text.png")
    assert "quick brown" in read("text.png")
    dataset = smr.from_items([{"png": GREY, "json": {"width": 17, "language": "german"}}] * 3)
    dataset.show(1, "json.width").save(tmp_path / "labels.png")
    assert "width: 17" in read("labels.png")
    for name in ("plots.png", "plots.html"):
        dataset.describe("json.width json.language").save(tmp_path / name)
    assert "german" in read("plots.png") and "german" in (tmp_path / "plots.html").read_text()
