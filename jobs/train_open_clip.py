"""Run open_clip's own trainer on shardmr's loader. It takes open_clip's arguments.

torchrun --nproc-per-node 8 -- jobs/train_open_clip.py --train-data shards/ --model ViT-B-32 --name run --resume latest

The shards have `jpg` and `txt`. Each epoch has every sample once, so --train-num-samples is not needed. open_clip saves
between epochs, and a resumed run gets the batches and the crops of an undisturbed one.
"""

import sys
from typing import Any

import open_clip_train.main
from open_clip_train.data import DataInfo

import shardmr as smr

open_clips_data = open_clip_train.main.get_data


def get_data(
    args: Any, transforms: Any, *others: Any, epoch: int, tokenizer: Any, **options: Any
) -> dict[str, DataInfo]:
    """Validation and zero-shot data stay with open_clip."""
    transform, path = transforms[0], args.train_data
    pairs = smr.read(path).decode("pil").to_tuple("jpg;png;jpeg;webp txt")
    pairs = pairs.map(lambda pair: {"image": transform(pair[0]), "text": tokenizer(pair[1])[0]})
    loader = pairs.loader(
        args.batch_size, seed=args.seed, accumulate=args.accum_freq, workers=args.workers, device=args.device,
        on_error="replace",
    )  # fmt: skip
    loader.set_epoch(epoch)
    loader.num_batches, loader.num_samples = len(loader), len(loader) * args.batch_size * args.world_size
    args.train_data = None
    data = open_clips_data(args, transforms, *others, epoch=epoch, tokenizer=tokenizer, **options)
    args.train_data = path
    return {**data, "train": DataInfo(loader)}


if __name__ == "__main__":
    open_clip_train.main.get_data = get_data
    open_clip_train.main.main(sys.argv[1:])
