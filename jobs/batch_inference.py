"""Label images with timm's pretrained resnet18.a1_in1k. Needs `pip install huggingface_hub safetensors`.

python jobs/batch_inference.py shards/ labelled/ --gpus 1 --scheduler tcp://head:8786

CPU workers decode and crop, and each GPU worker loads the model once. Every sample gets `pred.json`, with its five
likeliest ImageNet classes, and `embedding.npy`. Run it again after a failure, and it resumes.
"""

import argparse

import shardmr as smr

SHRINK, CROP = smr.image.Resize(236), smr.image.CenterCrop(224)


def prepare(sample: dict) -> dict:
    """The image's own bytes stay as they are."""
    return {**sample, "pixels.npy": CROP(SHRINK(sample["jpg"]))}


class Classifier:
    """ResNet-18, run straight from its weights. Its imports are inside, so that CPU workers never load torch."""

    def __init__(self, weights: str | None, device: str) -> None:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        self.weights = load_file(weights or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), device)

    def __call__(self, batch: dict) -> dict:
        from torch.nn import functional

        head = self.weights["fc.weight"]
        mean, std = head.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        values = ((batch.pop("pixels.npy").to(head) / 255 - mean) / std).permute(0, 3, 1, 2)
        values = functional.max_pool2d(self.convolve(values, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for block in (f"layer{layer}.{number}" for layer in (1, 2, 3, 4) for number in (0, 1)):
            shrinks = f"{block}.downsample.0.weight" in self.weights
            inner = self.convolve(values, f"{block}.conv1", f"{block}.bn1", 1 + shrinks).relu()
            kept = self.convolve(values, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else values
            values = (self.convolve(inner, f"{block}.conv2", f"{block}.bn2", 1) + kept).relu()
        embeddings = values.mean((2, 3))
        scores, classes = functional.linear(embeddings, head, self.weights["fc.bias"]).softmax(1).topk(5)
        classes, scores, embeddings = (own.cpu().numpy() for own in (classes, scores, embeddings))
        return {**batch, "pred.json": {"classes": classes, "scores": scores}, "embedding.npy": embeddings}

    def convolve(self, values, convolution: str, norm: str, stride: int):
        from torch.nn import functional

        kernel = self.weights[f"{convolution}.weight"]
        statistics = (self.weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(values, kernel, None, stride, kernel.shape[2] // 2), *statistics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="shards with the field jpg")
    parser.add_argument("out")
    parser.add_argument("--weights", help="a copy of model.safetensors; by default each worker downloads it")
    parser.add_argument("--gpus", type=int, default=0, help="1 runs the model on workers with the GPU resource")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--scheduler", help="a Dask scheduler's address; by default a local cluster")
    args = parser.parse_args()

    model = {"weights": args.weights, "device": "cuda" if args.gpus else "cpu"}
    prepared = smr.read(args.source).map(prepare)
    labelled = prepared.map_batches(Classifier, args.batch_size, gpus=args.gpus, format="torch", init_kwargs=model)
    print(labelled.write(args.out, client=args.scheduler))


if __name__ == "__main__":
    main()
