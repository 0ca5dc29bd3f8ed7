"""Store speech as FLAC at 16 kHz, and train a small CTC model on it, in batches of so many seconds.

torchrun --nproc-per-node 2 jobs/train_speech.py manifest.jsonl -o speech/

Each row of the manifest has `audio_filepath` and `text`.
"""

import argparse
import datetime

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import shardmr as smr

RATE, HOP = 16_000, 160
LETTERS = "_abcdefghijklmnopqrstuvwxyz' "  # the first is CTC's blank


def with_targets(sample: dict) -> tuple:
    letters = np.array([LETTERS.index(letter) for letter in sample["text"].lower() if letter in LETTERS[1:]], np.int64)
    return sample["flac"], len(sample["flac"]), letters, len(letters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest")
    parser.add_argument("-o", "--out", required=True)
    parser.add_argument("--seconds", type=float, default=40, help="of audio in a rank's batch, with its padding")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    dist.init_process_group("gloo", timeout=datetime.timedelta(days=1))
    if dist.get_rank() == 0:
        files = smr.from_table(
            args.manifest, files={"flac": "audio_filepath"}, columns=["text"], samples_per_shard=1000
        )
        decoded = files.map(smr.audio.Decode(rate=RATE, mono=True))
        print(decoded.write(args.out, columns={"seconds": smr.audio.duration}, max_failure_rate=0.01))
    dist.barrier()
    longest = args.seconds
    speech = smr.read(args.out).where(lambda columns: columns["seconds"] <= longest)
    speech = speech.map(smr.audio.Decode()).decode().map(with_targets)
    loader = speech.loader(None, length="seconds", max_total=args.seconds, collate=smr.Pad({0: 0, 2: 0}))

    layers = [nn.Conv1d(201, 128, 5, padding=2), nn.ReLU(), nn.Conv1d(128, len(LETTERS), 5, padding=2)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(args.epochs):
        losses, real, padded = [], 0, 0
        for audio, frames, letters, counts in loader:
            spectra = torch.stft(audio, 400, HOP, window=torch.hann_window(400), return_complex=True).abs().log1p()
            scores = model(spectra).permute(2, 0, 1).log_softmax(2)
            loss = nn.functional.ctc_loss(scores, letters, frames // HOP + 1, counts, zero_infinity=True)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses, real, padded = [*losses, loss.item()], real + int(frames.sum()), padded + audio.numel()
        summary = f"{len(losses)} steps, loss {np.mean(losses):.2f}, {1 - real / padded:.1%} padding"
        print(f"rank {dist.get_rank()}, epoch {epoch}: {summary}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
