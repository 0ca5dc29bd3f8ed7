"""Trains in each framework, and prints the samples of every optimiser step. Run as: runs.py FRAMEWORK... first|resumed

The first run has two ranks, and saves at step SAVED. The resumed one has one rank, and the same global batch.
"""

import json
import sys
from functools import partial

import numpy as np
import torch

import shardmr as smr

SAVED, STEPS = 5, 14
IS_FIRST = sys.argv[-1] == "first"
DATA = smr.read("in").decode()
HERE = {"workers": 0}
RAN = []


def counted(sample):
    RAN.append(sample["cls"])
    return {"ids": np.full(1 + sample["cls"] % 7, sample["cls"] + 1), "cls": sample["cls"], "labels": sample["cls"]}


def feeds(with_accumulation):
    """Each with the number of its batches in a step. They are made before there is a process group."""
    size, times, data = 2 if IS_FIRST else 4, 1 if IS_FIRST else 2, DATA.map(counted)
    plain = data.select("cls labels")
    rows = data.pack_sequences("ids", 8, keep="cls").map(lambda row: {"cls": np.resize(row["cls"], 8), "labels": 0})
    yield "loader", plain.loader(2 * size, **HERE), 1
    yield "stream", plain.stream(2 * size, lanes=4, **HERE), 1
    yield "stream with steps", plain.stream(2 * size, steps=STEPS, lanes=4, **HERE), 1
    yield "packed loader", rows.loader(size, **HERE), 1
    if with_accumulation:
        yield "accumulating loader", plain.loader(2, accumulate=2 * times, **HERE), 2 * times


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.steps, self.batch, self.evaluated = torch.nn.Linear(1, 1), [], [], []

    def forward(self, cls, labels=None):
        (self.batch if self.training else self.evaluated).extend(cls.flatten().tolist())
        return {"loss": self.layer(cls.float().reshape(-1, 1)).sum() * 0 + cls.float().mean(), "logits": cls}

    def optimizer(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.0)
        optimizer.register_step_post_hook(self.end_step)
        return optimizer

    def end_step(self, *_):
        self.steps.append(self.batch)
        self.batch = []


def in_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def configure_optimizers(self):
            return self.model.optimizer()

        def training_step(self, batch, _):
            return self.model(**{name: batch[name] for name in ("cls", "labels")})["loss"]

        def validation_step(self, batch, _):
            self.model(batch["cls"])

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    for name, feed, times in list(feeds(True)):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            f"lightning {name}", "{step}", every_n_train_steps=SAVED, save_top_k=-1
        )
        options = (
            {"devices": 2, "strategy": "ddp", "callbacks": [saving]} if IS_FIRST else {"enable_checkpointing": False}
        )
        trainer = lightning.Trainer(
            max_steps=STEPS, accumulate_grad_batches=times, num_sanity_val_steps=0, **quiet, **options
        )
        saved = None if IS_FIRST else f"lightning {name}/step={SAVED}.ckpt"
        trainer.fit(module := Module(), feed, ckpt_path=saved)
        yield name, module.model.steps
    trainer.validate(module, DATA.loader(4, shuffle=False, drop_last=False, **HERE), verbose=False)
    yield "evaluation", module.model.evaluated


def in_accelerate():
    import accelerate

    for name, feed, times in list(feeds(True)):
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=times), Model()
        wrapped, optimizer, feed = accelerator.prepare(model, model.optimizer(), feed)
        batches, done = feed, 0 if IS_FIRST else SAVED
        if not IS_FIRST:
            accelerator.load_state(f"accelerate {name}")
            batches = accelerate.skip_first_batches(feed, feed.step) if "packed" not in name else feed
        while done + len(model.steps) < STEPS:
            for batch in batches:
                with accelerator.accumulate(wrapped):
                    accelerator.backward(wrapped(batch["cls"])["loss"])
                    optimizer.step()
                if IS_FIRST and accelerator.sync_gradients and len(model.steps) == SAVED:
                    accelerator.save_state(f"accelerate {name}")
                if done + len(model.steps) == STEPS:
                    break
            batches = feed
        yield name, model.steps
    val = DATA.loader(4, shuffle=False, drop_last=False, pad_last=True, **HERE)
    gathered = [n for batch in val for n in accelerator.gather_for_metrics(batch["cls"]).tolist()]
    yield "evaluation", gathered * accelerator.is_main_process
    for start in ("fork", "spawn") if IS_FIRST else ():
        config = accelerate.DataLoaderConfiguration(dispatch_batches=start == "fork")
        stock = torch.utils.data.DataLoader(DATA.to_torch(), 5, num_workers=1, multiprocessing_context=start)
        stock = accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(stock) if start == "spawn" else stock
        yield f"evaluation of to_torch by {start}", [n for batch in stock for n in batch["cls"].tolist()]


def in_transformers():
    import transformers

    from shardmr.transformers import Trainer

    arguments = partial(
        transformers.TrainingArguments, max_steps=STEPS, save_steps=SAVED, use_cpu=True, report_to=[], disable_tqdm=True,
        logging_strategy="no", per_device_eval_batch_size=4, label_names=["labels"],
    )  # fmt: skip
    plain = DATA.map(lambda sample: {**sample, "labels": sample["cls"]})
    for name, feed, times in [*feeds(True), ("dataset", plain, 2 if IS_FIRST else 4)]:
        size = {"per_device_train_batch_size": 2} if name == "dataset" else {}
        args, model = arguments(f"transformers {name}", gradient_accumulation_steps=times, **size), Model()
        trainer = Trainer(model, args, train_dataset=feed, optimizers=(model.optimizer(), None))
        trainer.train(None if IS_FIRST else f"transformers {name}/checkpoint-{SAVED}")
        yield name, model.steps
    for name, val in (("evaluation", plain), ("evaluation of a loader", plain.select("cls labels").loader(4, **HERE))):
        found = [trainer.predict(val).predictions.tolist() for _ in range(2)]
        assert found[0] == found[1]
        yield name, found[0] * args.should_save
    args = transformers.Seq2SeqTrainingArguments(
        "seq2seq", use_cpu=True, report_to=[], label_names=["labels"], disable_tqdm=True
    )
    model.generation_config = transformers.GenerationConfig()
    trainer = type("Mine", (Trainer, transformers.Seq2SeqTrainer), {})(model, args)
    yield "evaluation by a subclass", trainer.predict(plain).predictions.tolist() * args.should_save


def in_dcp():
    import torch.distributed.checkpoint as dcp

    if IS_FIRST and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    for name, feed, _ in list(feeds(False)):
        model, done = Model(), 0 if IS_FIRST else SAVED
        state, optimizer = {"model": model, "data": feed}, model.optimizer()
        if not IS_FIRST:
            dcp.load(state, checkpoint_id=f"dcp {name}")
        while done + len(model.steps) < STEPS:
            for batch in feed:
                model(batch["cls"])
                optimizer.step()
                if IS_FIRST and len(model.steps) == SAVED:
                    dcp.save(state, checkpoint_id=f"dcp {name}")
                if done + len(model.steps) == STEPS:
                    break
        yield name, model.steps


if __name__ == "__main__":
    results = {}
    for framework in sys.argv[1:-1]:
        for name, found in globals()[f"in_{framework}"]():
            results[f"{framework}: {name}"] = {"found": found, "ran": len(RAN)}
            RAN.clear()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()  # gloo's threads can abort a process that exits with its group open
    print("\n" + json.dumps(results))
