"""The load workload on NVIDIA DALI's CPU operators: `python with_dali.py load INPUT OUTPUT`.

Like shardmr it starts without an index, and hands torch tensors over.
"""

import sys

from workloads import CORES, shards


def load(source, _):
    import torch
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=64, num_threads=CORES, device_id=None, seed=0)
    def augmented():
        jpegs, labels = fn.readers.webdataset(
            paths=shards(source), ext=["jpg", "cls"], random_shuffle=True, initial_fill=1000, name="reader"
        )
        crops = fn.decoders.image_random_crop(jpegs, output_type=types.RGB, random_area=[0.08, 1.0])
        images = fn.resize(crops, size=[224, 224], interp_type=types.INTERP_LINEAR, antialias=True)
        return fn.flip(images, horizontal=fn.random.coin_flip()), labels

    pipeline, count = augmented(), 0
    pipeline.build()
    for _ in range(pipeline.epoch_size("reader") // 64):
        images, labels = pipeline.run()
        batch = torch.from_numpy(images.as_array()).permute(0, 3, 1, 2)
        classes = torch.tensor([int(labels.at(at).tobytes()) for at in range(64)])
        count += len(classes) * (batch.shape[1:] == (3, 224, 224))
    print(count)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
