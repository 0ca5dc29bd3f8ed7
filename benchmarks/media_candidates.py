"""What media.py times: `python media_candidates.py FUNCTION SOURCE OUT`. Each function imports only what it uses."""

import io
import json
import os
import random
import sys
from itertools import islice
from pathlib import Path

GPT2, CORES = "openai-community/gpt2", len(os.sched_getaffinity(0))


def tokenize_shardmr(source, out):
    import shardmr as smr

    tokens = smr.from_table(source).map(smr.text.Tokenize(GPT2, field="text")).select("ids.npy")
    return f"{tokens.write(out, progress=False).tokens_out:,} tokens"


def _tokenize_file(paths):
    import tokenizers

    os.environ["RAYON_NUM_THREADS"] = "1"
    tokenizer, count = tokenizers.Tokenizer.from_pretrained(GPT2), 0
    if hasattr(tokenizer, "compile"):
        tokenizers.set_max_threads(1)
        encode = tokenizer.compile().encode_batch
    else:
        encode = tokenizer.encode_batch_fast
    for path in paths:
        with open(path) as lines:
            while texts := [json.loads(line)["text"] for line in islice(lines, 256)]:
                count += sum(map(len, encode(texts)))
    return count


def tokenize_alone(source, out):
    """A process a core that reads the lines and tokenises them, and writes nothing."""
    from multiprocessing import Pool

    files = sorted(Path(source).iterdir())
    with Pool(CORES) as pool:
        return f"{sum(pool.map(_tokenize_file, [files[n::CORES] for n in range(CORES)])):,} tokens"


def tokenize_datatrove(source, out):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    step = DocumentTokenizer(out, tokenizer_name_or_path=GPT2, eos_token=None, shuffle_documents=False)
    LocalPipelineExecutor([JsonlReader(source), step], tasks=CORES, workers=CORES, logging_dir=f"{out}/logs").run()
    return f"{sum(file.stat().st_size for file in Path(out).glob('*.ds')) // 2:,} tokens"


def _padding(batches):
    real, total = map(sum, zip(*((int(lengths.sum()), audio.numel()) for audio, lengths in batches), strict=True))
    return f"{real / 16000 / 3600:.1f} hours, {1 - real / total:.1%} padding"


def speech_shardmr(source, out):
    import shardmr as smr

    speech = (
        smr.read(source)
        .map(smr.audio.Decode(rate=16000, mono=True))
        .map(lambda sample: (sample["wav"], len(sample["wav"])))
    )
    return _padding(speech.loader(None, length="seconds", max_total=200, collate=smr.Pad({0: 0}), drop_last=False))


def speech_lhotse(source, out):
    import lhotse
    import torch
    from lhotse.dataset import AudioSamples, DynamicBucketingSampler

    class Batches(torch.utils.data.Dataset):
        def __getitem__(self, cuts):
            return AudioSamples()(cuts)

    cuts = lhotse.load_manifest_lazy(f"{source}/cuts.jsonl").resample(16000)
    sampler = DynamicBucketingSampler(cuts, max_duration=200, num_buckets=30, shuffle=True)
    return _padding(torch.utils.data.DataLoader(Batches(), sampler=sampler, batch_size=None, num_workers=CORES))


def video_shardmr(source, out):
    import shardmr as smr

    loader = smr.read(source).map(smr.video.RandomClip(16, stride=4)).to_tuple("mp4").loader(4)
    return f"{sum(len(clips) for (clips,) in loader)} clips"


def _clips_by(source, clip_of):
    import av
    import numpy as np
    import torch
    import webdataset

    def clip(sample):
        with av.open(io.BytesIO(sample["mp4"])) as file:
            file.streams.video[0].thread_count = 1
            return np.stack([frame.to_ndarray(format="rgb24") for frame in clip_of(file, file.streams.video[0])])

    dataset = webdataset.WebDataset(sorted(map(str, Path(source).glob("*.tar"))), shardshuffle=8).map(clip)
    return f"{sum(map(len, torch.utils.data.DataLoader(dataset, 4, num_workers=CORES)))} clips"


def video_webdataset(source, out):
    """It decodes every frame, and converts only the clip's to RGB."""

    def whole(file, stream):
        frames = list(file.decode(stream))
        return frames[random.randrange(len(frames) - 60) :: 4][:16]

    return _clips_by(source, whole)


def video_bare(source, out):
    """It takes the frame rate for constant, and checks nothing."""

    def seeking(file, stream):
        start = int(random.randrange(stream.frames - 60) / stream.average_rate / stream.time_base)
        file.seek(start, stream=stream)
        return islice((frame for frame in file.decode(stream) if frame.pts >= start), 0, 61, 4)

    return _clips_by(source, seeking)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
