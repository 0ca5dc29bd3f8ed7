"""Train a timm model as timm's train.py does: with its augmentation, Mixup, optimiser and schedule.

python jobs/train_timm.py train/ val/ --classes 1000 --checkpoint resnet.pt

The shards have an image and `cls`. Stop it at any time and start it again: it goes on from its last checkpoint, in the
middle of an epoch, with the same batches, augmentation and Mixup.
"""

import argparse
import os

import timm
import torch
from timm.data import Mixup, create_transform, resolve_model_data_config
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler

import shardmr as smr


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--checkpoint", required=True)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    return parser.parse_args()


def main() -> None:
    args, device = arguments(), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = timm.create_model(args.model, num_classes=args.classes).to(device)
    config = {**resolve_model_data_config(model), "input_size": (3, args.size, args.size)}

    def samples(path: str, **options: object) -> smr.Dataset:
        pairs = smr.read(path).decode("pil").to_tuple("jpg;jpeg;png;webp cls")
        return pairs.map_tuple(create_transform(**config, **options), None)

    mixup = Mixup(mixup_alpha=0.2, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=args.classes)
    train = samples(args.train, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25)
    train = train.loader(args.batch_size, device=device, on_batch=lambda batch: mixup(*batch))
    val = samples(args.val).loader(args.batch_size, shuffle=False, drop_last=False, device=device)

    optimizer, criterion = create_optimizer_v2(model, "adamw", 1e-3, weight_decay=0.05), SoftTargetCrossEntropy()
    schedule = CosineLRScheduler(optimizer, args.epochs * len(train), warmup_t=len(train) // 2, t_in_epochs=False)
    parts = {"model": model, "optimizer": optimizer, "loader": train}
    for name, state in (torch.load(args.checkpoint) if os.path.exists(args.checkpoint) else {}).items():
        parts[name].load_state_dict(state)

    for epoch in range(train.epoch, args.epochs):
        model.train()
        for images, targets in train:
            schedule.step_update(step := epoch * len(train) + train.step)
            loss = criterion(model(images), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % args.save_every == 0:
                print(f"step {step} loss {loss:.5f}", flush=True)
                torch.save({name: part.state_dict() for name, part in parts.items()}, f"{args.checkpoint}.new")
                os.replace(f"{args.checkpoint}.new", args.checkpoint)
        model.eval()
        with torch.no_grad():
            hits = torch.cat([model(images).argmax(1) == labels for images, labels in val])
        print(f"epoch {epoch} accuracy {hits.float().mean():.4f} on {len(hits)} images", flush=True)


if __name__ == "__main__":
    main()
