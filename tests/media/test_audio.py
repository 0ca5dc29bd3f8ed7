import io

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st
from media_files import movie, sound, tone
from support import INLINE, shard_bytes

import shardmr as smr
from shardmr.audio import Decode, RandomSegment, duration, rate_of, with_rate

FORMATS = {
    "wav": ("WAV", None),
    "flac": ("FLAC", None),
    "mp3": ("MP3", None),
    "ogg": ("OGG", None),
    "opus": ("OGG", "OPUS"),
}


@pytest.mark.parametrize("extension", FORMATS)
def test_decoding_resampling_and_mixing_equal_the_libraries(extension):
    sample = {extension: sound(tone(channels=2), 8000, *FORMATS[extension])}
    expected = soundfile.read(io.BytesIO(sample[extension]), dtype="float32")[0]
    tolerance = 0.1 if extension == "opus" else 1e-5  # libsndfile decodes Opus straight to its rate, with other edges
    assert np.allclose(Decode()(sample)[extension], expected, atol=tolerance) and duration(sample) == 1
    found = Decode(rate=16000, mono=True)(sample)[extension]
    assert found.dtype == np.float32 and rate_of(found) == 16000
    assert np.allclose(found, soxr.resample(expected.mean(1), 8000, 16000), atol=tolerance)
    assert next(iter(smr.from_items([sample]).decode()))[extension] == sample[extension]


def test_m4a_and_the_track_of_a_video(tmp_path):
    for name, frames in (("m4a", 0), ("mp4", 20)):
        sample = {name: movie(tmp_path / f"a.{name}", frames, audio=tone(2))}
        found = Decode(field=name, to="wav")(sample)["wav"]
        assert (
            found.shape == (16000,) and np.abs(found - tone(2))[500:-500].mean() < 0.02 and duration(sample, name) == 2
        )


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.95])
def test_a_cut_file_is_a_failed_sample(extension, share):
    data = sound(tone(5), 8000, *FORMATS[extension])
    dataset = smr.from_items([{"__key__": "cut", extension: data[: int(share * len(data))]}])
    with pytest.raises(smr.ShardmrError, match=rf'"cut".*"{extension}".*damaged, cut short'):
        list(dataset.map(Decode()))


@given(st.floats(0.01, 1.5), st.integers(0, 9))
def test_a_segment_is_a_seeded_slice_from_bytes_or_from_an_array(seconds, seed):
    ramp = np.arange(1, 8001, dtype=np.int16)
    dataset, op = smr.from_items([{"flac": sound(ramp, 8000, "FLAC")}]), RandomSegment(seconds, seed=seed)
    (direct,), (later,) = dataset.map(op), dataset.map(Decode()).map(op)
    found, count = direct["flac"] * 2**15, round(seconds * 8000)
    assert np.array_equal(direct["flac"], later["flac"]) and len(found) == count
    assert np.array_equal(found[:8000], ramp[int(found[0]) - 1 :][:count]) and not found[8000:].any()


@pytest.mark.parametrize("extension", FORMATS)
def test_a_job_writes_audio_by_its_extension_with_the_same_bytes_each_time(tmp_path, extension):
    dataset = (
        smr.from_items([{"wav": sound(tone())}] * 2).map(Decode(rate=16000)).shuffle_all().cache(tmp_path / "cache")
    )
    dataset = dataset.map(lambda sample: {"wav": sample["wav"][:8000]})
    dataset = dataset.map(lambda sample: {"wav": sample["wav"] / 2}).rename({"wav": extension})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDMR_CLUSTER", "inline")
        reports = [dataset.write(tmp_path / name, **INLINE) for name in "ab"]
    assert shard_bytes(tmp_path / "a") == shard_bytes(tmp_path / "b")
    found = next(iter(reports[0].dataset.map(Decode())))[extension]
    assert rate_of(found) == 16000 and np.abs(found - tone(0.5, 16000) / 2)[400:].mean() < 0.02


def test_the_rate_is_not_guessed_after_a_function_changed_the_length(tmp_path):
    decoded = smr.from_items([{"wav": sound(tone())}]).map(Decode())
    with pytest.raises(smr.ShardmrError, match="with_rate"):
        decoded.map(lambda sample: {"wav": sample["wav"][::2]}).write(tmp_path / "a", **INLINE)
    report = decoded.map(lambda sample: {"wav": with_rate(sample["wav"][::2], 4000)}).write(tmp_path / "b", **INLINE)
    assert duration(next(iter(report.dataset))) == 1


def test_audio_past_the_limit_is_refused(limit):
    limit("audio_samples", 10_000)
    for op, seconds in ((Decode(), 2), (Decode(rate=16000), 1), (RandomSegment(2), 1)):
        with pytest.raises(smr.ShardmrError, match="audio_samples"):
            op({"wav": sound(tone(seconds))})


def test_a_segment_of_an_mp3_with_a_varying_bit_rate_equals_the_whole_decode():
    noise = np.random.default_rng(0).normal(0, 0.1, 4 * 44100) * np.abs(np.sin(np.arange(4 * 44100) / 5000)) ** 8
    sample = {"__key__": "a", "mp3": sound(noise + tone(4, 44100) / 4, 44100, "MP3")}
    whole = smr.audio.Decode()(sample)["mp3"]
    for found in smr.from_items([sample] * 8).map(smr.audio.RandomSegment(0.5)):
        ends = np.lib.stride_tricks.sliding_window_view(whole, 32)
        end = np.abs(ends - found["mp3"][-32:]).max(axis=1).argmin() + 32
        assert np.abs(whole[end - 22050 : end] - found["mp3"]).max() < 1e-4


@pytest.mark.parametrize("format", ["AIFF", "RF64"])
def test_rarer_formats_are_checked_for_a_cut_too(format):
    data = sound(tone(), format=format)
    assert len(smr.audio.Decode()({"wav": data})["wav"]) == 8000
    with pytest.raises(smr.ShardmrError, match="cut short"):
        smr.audio.Decode()({"wav": data[:9000]})


@pytest.mark.parametrize("format", ["OGG", "MP3"])
def test_files_that_were_joined_are_read_whole(format):
    assert 6 <= len(Decode()({"ogg": 2 * sound(tone(3), format=format)})["ogg"]) / 8000 < 6.4


@pytest.mark.parametrize(
    ("form", "subtype", "to", "stored"),
    [
        ("FLAC", "PCM_24", "flac", "PCM_24"), ("WAV", "PCM_24", "flac", "PCM_24"), ("AIFF", "PCM_24", "wav", "PCM_24"),
        ("WAV", "FLOAT", "wav", "FLOAT"), ("FLAC", "PCM_16", "wav", "PCM_16"),
    ],
)  # fmt: skip
def test_a_job_keeps_every_bit(tmp_path, form, subtype, to, stored):
    data = sound(tone(0.1), format=form, subtype=subtype)
    decoded = smr.from_items([{to: data}]).map(smr.audio.Decode()).cache(tmp_path / "cache")
    (sample,) = decoded.map(lambda s: {to: s[to] * 1}).write(tmp_path / "out", **INLINE).dataset
    assert soundfile.info(io.BytesIO(sample[to])).subtype == stored
    assert np.array_equal(*(soundfile.read(io.BytesIO(own))[0] for own in (data, sample[to])))
