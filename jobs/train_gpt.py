"""Filter, deduplicate and tokenise JSON Lines or Parquet, and train a small GPT on it while that job runs.

torchrun --nproc-per-node 2 jobs/train_gpt.py corpus/ -o tokens/ --checkpoint gpt.pt

Stop it at any time and start it again, on any number of ranks: the job resumes, and the losses are the same.
"""

import argparse
import datetime
import os

import torch
import torch.distributed as dist
from torch import nn

import shardmr as smr


class Gpt(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int = 64) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 1, 4 * width, 0.0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(ids) + self.places.weight[: ids.shape[1]]
        unseen = ~(segments[:, :, None] == segments[:, None, :]).tril()  # later tokens, and other documents
        for layer in self.layers:
            hidden = layer(hidden, unseen)
        return self.head(hidden)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("-o", "--out", required=True)
    parser.add_argument("--checkpoint", required=True, help="a file that every rank can read")
    parser.add_argument("--field", default="text")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--vocabulary", type=int, default=50257, help="its last id ends each document")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--global-batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--samples-per-shard", type=int, default=20_000)
    return parser.parse_args()


def submit(args: argparse.Namespace) -> smr.Job:
    field = args.field
    documents = smr.from_table(args.corpus, columns=[field], samples_per_shard=args.samples_per_shard)
    documents = documents.filter(lambda sample: len(sample[field].split()) >= 5).distinct(field, ordered=False)
    tokens = documents.map(smr.text.Tokenize(args.tokenizer, field=field)).select("ids.npy")
    return tokens.submit(f"{args.out}/%06d.tar.zst")


def main() -> None:
    args = arguments()
    dist.init_process_group("gloo", timeout=datetime.timedelta(days=1))
    job = submit(args) if dist.get_rank() == 0 else None
    dist.barrier()
    rows = smr.read(args.out, follow=True).pack_sequences("ids.npy", args.length + 1, eos=args.vocabulary - 1)
    loader = rows.loader(args.global_batch // dist.get_world_size())

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Gpt(args.vocabulary, args.length))
    parts, step = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 3e-3), "loader": loader}, 0
    if os.path.exists(args.checkpoint):
        step = (saved := torch.load(args.checkpoint))["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    while step < args.steps:
        for batch in loader:
            ids = batch["ids.npy"].long()
            logits = model(ids[:, :-1], batch["segments.npy"][:, :-1])
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
            parts["optimizer"].zero_grad()
            loss.backward()
            parts["optimizer"].step()
            dist.all_reduce(loss := loss.detach())
            step += 1
            if job:
                print(f"step {step} loss {loss / dist.get_world_size():.4f}", flush=True)
                if step % 50 == 0 or step == args.steps:
                    torch.save(
                        {"step": step, **{name: part.state_dict() for name, part in parts.items()}},
                        f"{args.checkpoint}.new",
                    )
                    os.replace(f"{args.checkpoint}.new", args.checkpoint)
            if step == args.steps:
                break
    if job:
        print(job.result())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
