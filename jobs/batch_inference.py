"""Label images with a pretrained network. Needs `pip install timm`.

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
    def __init__(self, name: str, device: str) -> None:
        import timm  # here, so that CPU workers load neither it nor torch

        self.model = timm.create_model(name, pretrained=True).eval().to(device)
        self.device, self.classes = device, timm.data.ImageNetInfo()

    def __call__(self, batch: dict) -> dict:
        import torch

        mean, std = (torch.tensor(self.model.pretrained_cfg[name], device=self.device) for name in ("mean", "std"))
        with torch.inference_mode():
            images = ((batch.pop("pixels.npy").to(self.device) / 255 - mean) / std).permute(0, 3, 1, 2)
            features = self.model.forward_features(images)
            scores, classes = self.model.forward_head(features).softmax(1).topk(5)
            embeddings = self.model.forward_head(features, pre_logits=True)
        predictions = [
            [{"synset": self.classes.index_to_label_name(n), "score": score} for n, score in zip(*row, strict=True)]
            for row in zip(classes.tolist(), scores.tolist(), strict=True)
        ]
        return {**batch, "pred.json": predictions, "embedding.npy": embeddings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="shards with the field jpg")
    parser.add_argument("out")
    parser.add_argument("--model", default="hf_hub:timm/resnet18.a1_in1k", help="any of timm's with 224 x 224 inputs")
    parser.add_argument("--gpus", type=int, default=0, help="1 runs the model on workers with the GPU resource")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--scheduler", help="a Dask scheduler's address; by default a local cluster")
    args = parser.parse_args()

    model = {"name": args.model, "device": "cuda" if args.gpus else "cpu"}
    prepared = smr.read(args.source).map(prepare)
    labelled = prepared.map_batches(Classifier, args.batch_size, gpus=args.gpus, format="torch", init_kwargs=model)
    print(labelled.write(args.out, client=args.scheduler))


if __name__ == "__main__":
    main()
