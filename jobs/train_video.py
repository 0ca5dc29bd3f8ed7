"""Train a small 3D convolutional network on random clips of the videos in FOLDER/<class>/.

python jobs/train_video.py videos/ -o video-shards/
"""

import argparse

import torch
from torch import nn

import shardmr as smr
from shardmr.device import Normalize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("-o", "--out", required=True)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    files = smr.from_files(args.folder, samples_per_shard=100)
    report = files.write(args.out, columns={"frames": smr.video.frame_count}, max_failure_rate=0.1)
    print(report)
    videos = report.dataset.where(lambda columns: columns["frames"] >= 16)
    clips = videos.map(smr.video.RandomClip(16, stride=4, to="clip")).map(
        smr.image.RandomResizedCrop(64, scale=(0.5, 1))
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = clips.decode(only="cls").to_tuple("clip cls").loader(args.batch, device=device, on_device=[Normalize()])

    classes = max(videos.count_by("cls")) + 1
    layers = [nn.Conv3d(3, 16, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(16, classes)]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(args.epochs):
        for batch, labels in loader:
            loss = nn.functional.cross_entropy(model(batch), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: batches of {tuple(batch.shape)}, loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
