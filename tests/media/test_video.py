import json

import av
import numpy as np
import pytest
import torch
from media_files import all_frames, movie, sound, tone
from PIL import Image
from support import INLINE, cli, write_tar

import shardmr as smr
from shardmr.device import Normalize, RandomHorizontalFlip
from shardmr.video import Clip, RandomClip

UNEVEN = np.cumsum([0, *[10, 300, 40] * 13]).tolist()
KINDS = {
    "h264.mp4": {},
    "open-gop.mp4": {"x264-params": "open-gop=1:scenecut=0"},
    "uneven.mp4": {"times": UNEVEN},
    "uneven.mkv": {"times": UNEVEN},
    "vp9.webm": {"codec": "libvpx-vp9"},
    "mpeg4.avi": {"codec": "mpeg4"},
}


def numbers_in(clip, frames):
    return [next(at for at, frame in enumerate(frames) if np.array_equal(frame, own)) for own in clip]


@pytest.mark.parametrize("name", KINDS)
def test_clips_have_the_frames_of_a_whole_decode(tmp_path, name):
    field, data = name.partition(".")[2], movie(tmp_path / name, **KINDS[name])
    frames, starts = all_frames(data), set()
    assert smr.video.frame_count({field: data}) == len(frames) == 40
    for sample in smr.from_items([{field: data}] * 25).map(RandomClip(4, stride=3)):
        start, *rest = numbers_in(sample[field], frames)
        assert rest == [start + 3, start + 6, start + 9]
        starts.add(start)
    assert len(starts) > 10
    assert numbers_in(Clip(4)({field: data})[field], frames) == [0, 13, 26, 39]


def test_with_a_rate_frames_are_those_on_screen_at_even_times(tmp_path):
    data = movie(tmp_path / "a.mkv", times=UNEVEN)
    numbers = numbers_in(RandomClip(8, rate=5)({"mkv": data})["mkv"], all_frames(data))
    assert numbers == (np.searchsorted(UNEVEN, UNEVEN[numbers[0]] + 200 * np.arange(8), "right") - 1).tolist()


def test_a_short_video_repeats_loops_or_fails(tmp_path):
    frames = all_frames(data := movie(tmp_path / "a.mp4", 5))
    for short, expected in (("repeat", [0, 2, 4, 4]), ("loop", [0, 2, 4, 1])):
        assert numbers_in(RandomClip(4, 2, short=short)({"mp4": data})["mp4"], frames) == expected
    assert len(RandomClip(3, 2, short="error")({"mp4": data})["mp4"]) == 3
    with pytest.raises(smr.ShardmrError, match=r"5 frames .* too few"):
        RandomClip(4, 2, short="error")({"mp4": data})


def test_columns_and_frames_are_upright(tmp_path):
    if not hasattr(av.VideoStream, "set_display_rotation"):
        pytest.skip("this av cannot write the tag")
    data = movie(tmp_path / "a.mp4", rotation=90)
    assert np.array_equal(Clip(40)({"mp4": data})["mp4"], np.rot90(all_frames(data), 1, (1, 2)))
    columns = {name: getattr(smr.video, name) for name in ("frame_count", "frame_rate", "duration", "size")}
    (row,) = smr.from_items([{"mp4": data}]).with_columns(**columns).to_table().to_pylist()
    assert [row[name] for name in columns] == [40, 10, 4, [64, 48]]


def test_a_clip_comes_with_its_own_sound(tmp_path):
    audio = np.concatenate([tone(2, pitch=300), tone(2, pitch=700)]) * np.linspace(0.2, 1, 32000, dtype=np.float32)
    frames = all_frames(data := movie(tmp_path / "a.mp4", audio=audio))
    for sample in smr.from_items([{"mp4": data}] * 5).map(RandomClip(5, 2, audio="wav")):
        start = numbers_in(sample["mp4"], frames)[0] * 800
        assert (
            smr.audio.rate_of(sample["wav"]) == 8000
            and np.abs(sample["wav"] - audio[start : start + 7200]).mean() < 0.02
        )


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize("share", [0, 0.4, 0.8])
def test_a_cut_video_is_a_failed_sample(tmp_path, name, share):
    options = {"movflags": "faststart"} if "fast" in name else None
    data = movie(tmp_path / name, 200, "mpeg4", options=options)
    with pytest.raises(smr.ShardmrError, match=r'"cut".*damaged, cut short'):
        list(smr.from_items([{"__key__": "cut", name[-3:]: data[: int(share * len(data))]}]).map(RandomClip(2)))


def test_a_playlist_opens_no_other_file_and_limits_hold(tmp_path, limit):
    data = movie(tmp_path / "a.mp4")
    with pytest.raises(smr.ShardmrError, match="another format"):
        Clip(1)({"mp4": f"ffconcat version 1.0\nfile {tmp_path}/a.mp4\n".encode()})
    limit("video_pixels", 64 * 48 * 3)
    with pytest.raises(smr.ShardmrError, match="video_pixels"):
        Clip(4)({"mp4": data})
    with pytest.raises(smr.ShardmrError, match="video_frames"):
        Clip(10**6)


def test_image_ops_treat_frames_alike_and_batches_are_ncthw(tmp_path):
    data = movie(tmp_path / "a.mp4", 1)
    clips = smr.from_items([{"mp4": data}] * 8).map(Clip(3)).map(smr.image.RandomResizedCrop((20, 30)))
    clips = clips.map(lambda sample: {"mp4": sample["mp4"].copy()}).to_tuple("mp4")
    (batch,) = next(iter(clips.loader(8, workers=1, on_device=[RandomHorizontalFlip(), Normalize()])))
    assert batch.shape == (8, 3, 3, 20, 30) and batch.dtype == torch.float32
    assert torch.equal(batch[:, :, 0], batch[:, :, 2]) and len(batch.unique(dim=0)) > 1
    assert next(iter(clips.loader(8, workers=0, format="numpy")))[0].shape == (8, 3, 20, 30, 3)
    assert np.array_equal(list(clips.map_batches(lambda batch: batch, 4, format="torch")), list(clips))


def test_check_stats_and_show_understand_media(tmp_path):
    video, speech = movie(tmp_path / "a.mp4"), sound(tone(2), 8000, "FLAC")
    samples = [{"mp4": video, "flac": speech, "txt": "two words", "ids.npy": np.arange(5, dtype=np.uint16)}] * 2
    smr.from_items(samples).write(tmp_path / "in", **INLINE)
    fields = json.loads(cli("stats", tmp_path / "in", "--json").stdout)["fields"]
    assert [
        fields[name][unit]
        for name, unit in (("mp4", "frames"), ("flac", "seconds"), ("txt", "words"), ("ids.npy", "integers"))
    ] == [80, 4, 4, 10]
    shown = cli("show", tmp_path / "in").stdout
    assert "64 x 48 at 10 frames a second" in shown and "8,000 Hz, mono" in shown and "[0, 1, 2, 3, 4]" in shown
    assert "Drew 4" in cli("show", tmp_path / "in", "--sheet", tmp_path / "a.png").stderr and Image.open(
        tmp_path / "a.png"
    )
    cli("check", "--decode", tmp_path / "in")
    write_tar(tmp_path / "bad.tar", [{"__key__": "v", "mp4": video[:-900]}, {"__key__": "s", "flac": speech[:-900]}])
    said = cli("check", "--decode", tmp_path / "bad.tar", status=1).stdout
    assert 'sample "v"' in said and 'sample "s"' in said and "1 damaged" in cli("stats", tmp_path / "bad.tar").stdout


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.mp4"])
def test_a_cut_near_the_end_is_found(tmp_path, name):
    options = {"movflags": "frag_keyframe+empty_moov"} if name == "a.mp4" else None
    data = movie(tmp_path / name, codec="mpeg4", options=options)
    assert smr.video.frame_count({name[2:]: data}) == 40
    with pytest.raises(smr.ShardmrError, match="cut short"):
        smr.video.frame_count({name[2:]: data[: data.rindex(b"moof") + 20] if options else data[:-30]})


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_mirror_tag_is_followed(tmp_path, degrees):
    if not hasattr(av.VideoStream, "set_display_rotation"):
        pytest.skip("this av cannot write the tag")
    data = movie(tmp_path / "a.mp4", rotation=degrees, mirrors=True)
    assert np.array_equal(Clip(1)({"mp4": data})["mp4"][0], np.rot90(all_frames(data)[19], degrees // 90)[:, ::-1])
