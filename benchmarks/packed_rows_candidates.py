"""Each candidate of packed_rows.py: shuffled rows within both limits, with their images at 336 x 336, on two workers."""

import io
import json
import sys
import time

import numpy as np

LENGTH, IMAGES, SIZE, ROWS, WORKERS = 4096, 18, 336, 2, 2


def collate(rows: list[dict]) -> dict:
    names = "0.jpg", "1.jpg", "2.jpg"
    images = [
        image
        for row in rows
        for own in zip(*(row[name] for name in names if name in row), strict=True)
        for image in own
        if image is not None
    ]
    stacked = {
        name: np.stack([row[name] for row in rows])
        for name in ("ids.npy", "labels.npy", "positions.npy", "segments.npy")
    }
    return {**stacked, "pixels": np.stack(images) if images else np.zeros((0, SIZE, SIZE, 3), np.uint8)}


def with_shardmr(folder: str, kind: str):
    import torch

    import shardmr as smr

    rows = smr.read(folder).pack_sequences(
        "ids.npy labels.npy",
        LENGTH,
        pad={"labels.npy": -100},
        keep="*.jpg",
        limits={"json.images": IMAGES},
        positions=True,
    )
    rows = rows.map(smr.image.Resize(SIZE, field="*.jpg")).map(smr.image.CenterCrop(SIZE, field="*.jpg"))
    feed = getattr(rows, kind)(ROWS, collate=collate, workers=WORKERS)
    while True:
        for batch in feed:
            yield {name: torch.from_numpy(value) for name, value in batch.items()}


def with_energon(folder: str):
    """Images stay encoded until after packing here too, and Pillow decodes no more of them than it needs."""
    import torch
    from megatron import energon
    from PIL import Image

    @energon.edataclass
    class Chat(energon.Sample):
        ids: np.ndarray
        labels: np.ndarray
        images: list

    @energon.stateless
    def cook(sample: dict) -> Chat:
        ids, labels = (np.load(io.BytesIO(sample[name])) for name in ("ids.npy", "labels.npy"))
        images = [sample[f"{at}.jpg"] for at in range(json.loads(sample["json"])["images"])]
        return Chat(**energon.basic_sample_keys(sample), ids=ids, labels=labels, images=images)

    def pixels(data: bytes) -> np.ndarray:
        image = Image.open(io.BytesIO(data))
        image.draft("RGB", (SIZE, SIZE))
        (width, height), side = image.size, min(image.size)
        box = (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
        return np.asarray(image.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BICUBIC, box))

    class Encoder(energon.TaskEncoder):
        cookers, decoder = [energon.Cooker(cook)], None

        def select_samples_to_pack(self, samples: list[Chat]) -> list[list[Chat]]:
            rows: list[list] = []
            for chat in sorted(samples, key=lambda chat: -len(chat.ids)):
                row = next((own for own in rows if own[0] >= len(chat.ids) and own[1] >= len(chat.images)), None)
                rows += [] if row else [row := [LENGTH, IMAGES]]
                row[:] = row[0] - len(chat.ids), row[1] - len(chat.images), *row[2:], chat
            return [row[2:] for row in rows]

        @energon.stateless
        def pack_selected_samples(self, chats: list[Chat]) -> dict:
            def row(pieces: list, fill: int = 0) -> np.ndarray:
                return np.pad(joined := np.concatenate(pieces), (0, LENGTH - len(joined)), constant_values=fill)

            return {
                "ids.npy": row([chat.ids for chat in chats]),
                "labels.npy": row([chat.labels for chat in chats], -100),
                "positions.npy": row([np.arange(len(chat.ids), dtype=np.int32) for chat in chats]),
                "segments.npy": row([np.full(len(chat.ids), at, np.int32) for at, chat in enumerate(chats, 1)]),
                "0.jpg": [pixels(data) for chat in chats for data in chat.images],
            }

        @energon.stateless
        def batch(self, rows: list[dict]) -> dict:
            return {name: torch.from_numpy(value) for name, value in collate(rows).items()}

    dataset = energon.get_train_dataset(
        folder, worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=WORKERS), batch_size=ROWS,
        packing_buffer_size=256, shuffle_buffer_size=256, max_samples_per_sequence=64, task_encoder=Encoder(),
    )  # fmt: skip
    yield from energon.get_savable_loader(dataset)


def main(candidate: str, folder: str, wanted: str) -> None:
    samples, images, fills, started = 0, 0, [], 0.0
    for batch in with_energon(folder) if candidate == "energon" else with_shardmr(folder, candidate):
        assert batch["pixels"].shape[1:] == (SIZE, SIZE, 3) and batch["ids.npy"].shape == (ROWS, LENGTH)
        images, started = (images + len(batch["pixels"]), started) if started else (0, time.perf_counter())
        fills.append(float((batch["segments.npy"] > 0).float().mean()))
        if (samples := samples + int(batch["segments.npy"].amax(1).sum())) >= int(wanted):
            break
    print(json.dumps({"rate": images / (time.perf_counter() - started), "fill": float(np.mean(fills))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
