"""Train a small convolutional network in JAX, on NumPy batches. It never imports torch.

python jobs/train_jax.py train/ val/ --classes 10 --checkpoint net.npz

The shards have an image and `cls`. Stop it at any time and start it again: it goes on from its last checkpoint, with the
same batches. On several hosts, give each loader rank=jax.process_index() and world_size=jax.process_count().
"""

import argparse
import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import shardmr as smr

SIZE, WIDTH = 28, 16


def logits_of(weights: dict[str, Any], images: Any) -> Any:
    hidden = jax.lax.conv_general_dilated(
        images / 127.5 - 1, weights["kernel"], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return jax.nn.relu(hidden).reshape(len(images), -1) @ weights["head"]


@jax.jit
def step(weights: dict[str, Any], images: Any, labels: Any) -> tuple[dict[str, Any], Any]:
    def loss_of(weights: dict[str, Any]) -> Any:
        return -jnp.take_along_axis(jax.nn.log_softmax(logits_of(weights, images)), labels[:, None], 1).mean()

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    return jax.tree.map(lambda weight, gradient: weight - 0.02 * gradient, weights, gradients), loss


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--checkpoint", required=True)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    return parser.parse_args()


def main() -> None:
    args = arguments()
    train, val = (smr.read(path).map(smr.image.Resize(SIZE)) for path in (args.train, args.val))
    train = train.map(smr.image.RandomCrop(SIZE, padding=1)).decode().to_tuple("jpg;jpeg;png;webp cls")
    val = val.map(smr.image.CenterCrop(SIZE)).decode().to_tuple("jpg;jpeg;png;webp cls")
    train = train.loader(args.batch_size, format="numpy")
    # With pad_last, all batches have one shape, so nothing is compiled twice.
    val = val.loader(args.batch_size, format="numpy", shuffle=False, drop_last=False, pad_last=True)

    weights = {
        "kernel": jax.random.normal(jax.random.key(0), (5, 5, 3, WIDTH)) / 10,
        "head": jnp.zeros(((SIZE // 2) ** 2 * WIDTH, args.classes)),
    }
    if os.path.exists(args.checkpoint):
        weights = dict(np.load(args.checkpoint))
        train.load_state_dict(json.loads(weights.pop("loader").item()))

    predict = jax.jit(lambda weights, images: logits_of(weights, images).argmax(1))
    for epoch in range(train.epoch, args.epochs):
        for images, labels in train:
            weights, loss = step(weights, images, labels)
            if (number := epoch * len(train) + train.step) % args.save_every == 0:
                print(f"step {number} loss {loss:.5f}", flush=True)
                np.savez(f"{args.checkpoint}.new.npz", loader=json.dumps(train.state_dict()), **weights)
                os.replace(f"{args.checkpoint}.new.npz", args.checkpoint)
        hits = np.concatenate([(predict(weights, images) == labels)[: val.valid] for images, labels in val])
        print(f"epoch {epoch} accuracy {hits.mean():.4f} on {len(hits)} images", flush=True)


if __name__ == "__main__":
    main()
