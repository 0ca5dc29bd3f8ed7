"""Train a vision-language model on packed rows of chats and plain text, with Hugging Face's Trainer.

python jobs/train_llava.py chats.json -o run/ --text corpus.jsonl

The chats are in LLaVA's form: `conversations`, with "<image>" for each file that `image` names, if it names any. Stop it at
any time and start it again, also under torchrun: it goes on from its last checkpoint. The model is tiny and untrained.
"""

import argparse
import os
from typing import Any

import numpy as np
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import shardmr as smr
from shardmr.transformers import Trainer

SIZE, PATCH = 64, 16
IMAGE, IGNORED = "<image>", -100
ROLES = {"human": "user", "gpt": "assistant"}


def load_tokenizer(name: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(name, extra_special_tokens={"image_token": IMAGE})


class EncodeChat:
    """Adds a chat's tokens, with one for each patch of an image. Only the answers' tokens get a label."""

    def __init__(self, tokenizer: str) -> None:
        self.tokenizer = load_tokenizer(tokenizer)

    def __call__(self, chat: dict[str, Any]) -> dict[str, Any]:
        images = {name: value for name, value in chat.items() if name.endswith(".jpg")}
        if (marks := sum(turn["value"].count(IMAGE) for turn in chat["conversations"])) != len(images):
            raise ValueError(f"The chat has {marks} {IMAGE} marks and {len(images)} images.")
        patches = IMAGE * (SIZE // PATCH) ** 2
        turns = [
            {"role": ROLES.get(turn["from"], turn["from"]), "content": turn["value"].replace(IMAGE, patches)}
            for turn in chat["conversations"]
        ]
        text = self.text_of(turns)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, ends = np.array(encoded["input_ids"], np.int32), np.array(encoded["offset_mapping"])[:, 1]
        labels = np.full_like(ids, IGNORED)
        for at in (at for at, turn in enumerate(turns) if turn["role"] == "assistant"):
            prompt, answered = self.text_of(turns[:at], add_generation_prompt=True), self.text_of(turns[: at + 1])
            if not (answered.startswith(prompt) and text.startswith(answered)):
                raise ValueError(
                    "This chat template rewrites earlier turns, so the answers cannot be found in its text."
                )
            is_answer = (ends > len(prompt)) & (ends <= len(answered))
            labels[is_answer] = ids[is_answer]
        return {"ids.npy": ids, "labels.npy": labels, **images}

    def text_of(self, turns: list[dict[str, str]], **options: Any) -> str:
        return self.tokenizer.apply_chat_template(turns, tokenize=False, **options)


class EncodeText:
    """Cuts a document into pieces that fit a row."""

    def __init__(self, tokenizer: str, length: int) -> None:
        self.tokenizer, self.length = load_tokenizer(tokenizer), length

    def __call__(self, document: dict[str, Any]) -> Any:
        ids = self.tokenizer(document["text"], split_special_tokens=True, verbose=False)["input_ids"]
        ids = np.array([*ids, self.tokenizer.eos_token_id], np.int32)
        for piece in np.split(ids, range(self.length, len(ids), self.length)):
            # In a row, a label on the first token would be predicted from the sample before it.
            yield {"ids.npy": piece, "labels.npy": np.append(np.int32(IGNORED), piece[1:])}


def packed(samples: smr.Dataset, length: int, images: int) -> smr.Dataset:
    return samples.pack_sequences(
        "ids.npy labels.npy", length, pad={"labels.npy": IGNORED}, keep="*.jpg", limits={"*.jpg": images}, positions=True,
        too_long="skip",
    )  # fmt: skip


def with_pixels(rows: smr.Dataset) -> smr.Dataset:
    return rows.map(smr.image.Resize(SIZE, field="*.jpg")).map(smr.image.CenterCrop(SIZE, field="*.jpg"))


def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The model's inputs. The images are in the order of their marks: by row, by sample, and by number."""
    images = [
        row[name][at]
        for row in rows
        for at in range(len(row["__keys__"]))
        for name in sorted((name for name in row if name.endswith(".jpg")), key=lambda name: int(name[:-4]))
        if row[name][at] is not None
    ]
    fields = {"input_ids": "ids.npy", "labels": "labels.npy", "position_ids": "positions.npy"}
    batch = {name: torch.tensor(np.stack([row[field] for row in rows])).long() for name, field in fields.items()}
    pixels = {"pixel_values": torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1} if images else {}
    # Without a cache and an attention_mask, transformers keeps samples apart wherever the positions start again.
    return {**batch, **pixels, "use_cache": False}


def tiny_model(tokenizer: Any) -> Any:
    small = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=SIZE, patch_size=PATCH, **small),
        text_config=transformers.LlamaConfig(vocab_size=len(tokenizer), **small),
        image_token_index=tokenizer.image_token_id,
    )
    return transformers.LlavaForConditionalGeneration(config)


@torch.no_grad()
def compare_losses(model: Any, chats: smr.Dataset, row: dict[str, Any]) -> None:
    """Print the loss of each sample of a row: within it, and in a call of its own with no packing."""
    batch = {name: torch.as_tensor(value).to(model.device) for name, value in collate([row]).items()}
    logits = model.eval()(**batch).logits[0]
    losses = torch.nn.functional.cross_entropy(logits[:-1], batch["labels"][0, 1:], reduction="none")
    bounds = smr.cumulative_lengths(row["segments.npy"])
    samples = {sample["__key__"]: sample for sample in with_pixels(chats.subset(row["__keys__"]).decode(only="npy"))}
    for key, start, end in zip(row["__keys__"], bounds, bounds[1:], strict=False):
        own = slice(max(start - 1, 0), end - 1)  # each label is predicted from the place before it
        within = losses[own].sum() / (batch["labels"][0, start:end] != IGNORED).sum()
        images = [value for name, value in samples[key].items() if name.endswith(".jpg")]
        pixels = torch.tensor(np.stack(images)).permute(0, 3, 1, 2).to(model.device) / 127.5 - 1 if images else None
        ids, labels = (
            torch.tensor(samples[key][name])[None].long().to(model.device) for name in ("ids.npy", "labels.npy")
        )
        alone = model(input_ids=ids, labels=labels, pixel_values=pixels).loss
        print(f"chat {key} with {len(images)} images: loss {within:.5f} packed, {alone:.5f} alone")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chats", help="JSON or JSON Lines")
    parser.add_argument("--image-folder", help="where the paths of images start, if not at the chats' folder")
    parser.add_argument("-o", "--out", required=True)
    parser.add_argument("--text", help="a table with a column `text`, to mix in")
    parser.add_argument("--text-share", type=float, default=0.2, help="of the tokens")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--images", type=int, default=8, help="the most in a row")
    parser.add_argument("--global-batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--max-failures", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    options = arguments()
    args = transformers.TrainingArguments(
        f"{options.out}/checkpoints", max_steps=options.steps, learning_rate=3e-3, lr_scheduler_type="constant",
        logging_steps=10, save_steps=10, save_total_limit=2, report_to=[], disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(), ddp_find_unused_parameters=True, ddp_timeout=86400,
    )  # fmt: skip
    encoding = {"tokenizer": options.tokenizer}
    with args.main_process_first(local=False):  # the other ranks then find the jobs done
        chats = smr.from_table(
            options.chats, files={"*.jpg": "image"}, root=options.image_folder, samples_per_shard=2000
        )
        chats = chats.map(EncodeChat, init_kwargs=encoding)
        chats = chats.write(f"{options.out}/chats/", max_failures=options.max_failures).dataset
        rows = packed(chats, options.length, options.images)
        if options.text:
            text = smr.from_table(options.text, samples_per_shard=20_000)
            text = text.flat_map(EncodeText, init_kwargs={**encoding, "length": options.length})
            text = packed(text.write(f"{options.out}/text/").dataset, options.length, options.images)
            rows = smr.mix({"chats": rows, "text": text}, [1 - options.text_share, options.text_share])
    loader = with_pixels(rows).loader(options.global_batch // args.world_size, collate=collate)

    transformers.set_seed(args.seed)
    saved = get_last_checkpoint(args.output_dir) if os.path.isdir(args.output_dir) else None
    # transformers saves this model's weights under older names, which only from_pretrained maps back.
    model = (
        transformers.LlavaForConditionalGeneration.from_pretrained(saved)
        if saved
        else tiny_model(load_tokenizer(options.tokenizer))
    )
    Trainer(model, args, train_dataset=loader).train(saved)
    if args.should_save:
        print("Samples so far:", loader.seen)
        compare_losses(model, chats, next(iter(with_pixels(packed(chats, options.length, options.images)))))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
