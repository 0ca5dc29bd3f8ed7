"""From a table of URLs to a training split: fetch, filter, score and embed, deduplicate, keep the best, and train.

    python jobs/curate.py urls.parquet -o curated/

The table has the columns `url` and `cls`. The model needs `pip install transformers`. Run it again to resume. Only the
fetch stores images: every later step adds a small table or a column, and training reads the chosen samples in place.
"""

import argparse

import numpy as np
import torch
from torch import nn

import shardmr as smr
from shardmr.device import Normalize

MEAN, STD = torch.tensor([0.485, 0.456, 0.406])[:, None, None], torch.tensor([0.229, 0.224, 0.225])[:, None, None]


class Embed:
    """Gives each image an embedding, and a score: how clearly its patches differ, so that blank images rank low."""

    def __init__(self, model: str, device: str) -> None:
        if model.endswith(".pt2"):
            self.tokens = torch.export.load(model).module().to(device)
        else:
            from transformers import AutoModel

            network = AutoModel.from_pretrained(model).to(device)
            self.tokens = lambda pixels: network(pixels).last_hidden_state
        self.device = device

    @torch.inference_mode()
    def __call__(self, batch: dict) -> dict:
        tokens = self.tokens(((batch["jpg"] / 255 - MEAN) / STD).to(self.device)).cpu()
        return {"emb.npy": tokens[:, 0], "score": tokens[:, 1:].std(dim=1).mean(dim=1)}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("-o", "--out", required=True)
    parser.add_argument(
        "--model", default="facebook/dinov2-small", help="a name on the Hub, or a .pt2 that gives tokens"
    )
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--min-side", type=int, default=128)
    parser.add_argument("--allow-private", action="store_true")
    parser.add_argument("--samples-per-shard", type=int, default=10_000)
    parser.add_argument("--batch", type=int, default=16)
    return parser.parse_args()


def main() -> None:
    args = arguments()
    device, min_side = "cuda" if args.gpus else "cpu", args.min_side

    urls = smr.from_table(args.table, samples_per_shard=args.samples_per_shard)
    images = urls.fetch("url", to="jpg", allow_private=args.allow_private).map(smr.image.Resize(256, upscale=False))
    large = images.filter(lambda sample: min(sample["jpg"].shape[:2]) >= min_side, name="too_small")
    print(fetched := large.write(f"{args.out}/raw/", max_failure_rate=0.4))

    squares = fetched.dataset.select("jpg").map(smr.image.Resize(224)).map(smr.image.CenterCrop(224))
    scored = squares.map_batches(
        Embed, 32, args.gpus, format="torch", init_kwargs={"model": args.model, "device": device}
    )
    print(scored.write_table(f"{args.out}/scores/"))

    unique = fetched.dataset.with_columns(f"{args.out}/scores/").distinct_near("emb.npy")
    least = float(np.quantile(unique.to_table()["score"], 0.7))
    parts = unique.where(lambda columns: columns["score"] >= least).split_by_hash({"train": 0.8, "val": 0.2})
    print(
        f"{unique.count()} are distinct. The best: {parts['train'].count()} to train on, {parts['val'].count()} held out"
    )

    classes = 1 + max(map(int, fetched.dataset.count_by("cls")))
    model = nn.Sequential(
        nn.Conv2d(3, 32, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes)
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    train = parts["train"].map(smr.image.RandomResizedCrop(64)).decode().to_tuple("jpg cls")
    loader = train.loader(args.batch, device=device, on_device=[Normalize()])
    for epoch in range(2):
        for pixels, labels in loader:
            loss = nn.functional.cross_entropy(model(pixels), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: {len(loader)} steps, loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
