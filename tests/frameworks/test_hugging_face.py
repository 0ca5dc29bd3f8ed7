"""Accelerate and Trainer, on one rank."""

import json

import accelerate
import pytest
import torch
import transformers
from media_files import word_tokenizer
from support import ROOT, make_shards

import shardmr as smr
from shardmr.transformers import Trainer

HERE = {"workers": 0}


@pytest.fixture
def data(tmp_path):
    yield smr.read(make_shards(tmp_path / "in", [20, 22])).decode().map(lambda sample: {"labels": sample["cls"]})
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def test_accumulation_ends_with_the_epoch_as_for_a_stock_loader(data):
    def steps(loader, epochs):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
        for _ in range(epochs):
            for _ in loader:
                with accelerator.accumulate(model):
                    yield accelerator.sync_gradients

    wanted = list(steps(torch.utils.data.DataLoader(range(40), 4), 2))
    assert (
        list(steps(data.loader(4, **HERE), 2)) == wanted
        and list(steps(data.stream(4, steps=10, **HERE), 1)) == wanted[:10]
    )


@pytest.mark.parametrize("skipped", [0, 10, None, "set_epoch"])
def test_an_epoch_that_was_saved_on_its_last_batch_does_not_come_again(data, tmp_path, skipped):
    def keys(loader):
        return [batch["__key__"] for batch in loader]

    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(data.loader(4, **HERE))
    for _ in loader:
        accelerator.save_state(tmp_path / "saved")
    wanted = keys(loader)
    accelerator.load_state(tmp_path / "saved")
    if skipped == "set_epoch":
        loader.set_epoch(0)
    rest = keys(accelerate.skip_first_batches(loader, skipped) if isinstance(skipped, int) else loader)
    assert (rest + keys(loader) if skipped else rest) == wanted


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, labels):
        self.seen += labels.tolist() * self.training
        return {"loss": self.weight.sum() * 0 + labels.float().mean(), "logits": labels}


def trainer_of(folder, train, val=None, options=None, **arguments):
    args = transformers.TrainingArguments(folder / "run", use_cpu=True, report_to=[], disable_tqdm=True, **arguments)
    return Trainer(Model(), args, train_dataset=train, eval_dataset=val, **options or {})


def test_epochs_of_other_lengths_lose_nothing_and_resume(data, tmp_path):
    def make():
        return data.loader(None, length=lambda sample: 5 + sample["labels"] * 37 % 90, max_total=300, **HERE)

    plain, options = make(), {"save_steps": 25, "num_train_epochs": 6, "restore_callback_states_from_checkpoint": True}
    batches = [batch["labels"].tolist() for _ in range(8) for batch in plain][: 6 * len(make())]
    first, later = trainer_of(tmp_path, make(), **options), trainer_of(tmp_path, make(), **options)
    first.train()
    later.train(str(tmp_path / "run/checkpoint-25"))
    assert [first.model.seen, later.model.seen] == [[n for own in batches[start:] for n in own] for start in (0, 25)]


def test_the_evaluation_loss_weighs_a_short_batch_by_its_size(data, tmp_path):
    val = {"loader": data.loader(8, **HERE), "dataset": data}
    metrics = trainer_of(tmp_path, None, val).evaluate()
    assert metrics["eval_loader_loss"] == metrics["eval_dataset_loss"] == pytest.approx(20.5)


def test_a_streams_steps_are_the_runs_and_its_mix_may_change(data, tmp_path):
    def mixed(weight):
        return smr.mix({"a": data, "b": data.map(lambda _: {"labels": -1})}, [1, weight]).stream(4, steps=12, **HERE)

    first = trainer_of(tmp_path, mixed(1), gradient_accumulation_steps=2, save_steps=3)
    assert first.train().global_step == 6 and len(first.model.seen) == 48
    saved = str(tmp_path / "run/checkpoint-3")
    with pytest.raises(smr.ShardmrError, match="strict=False"):
        trainer_of(tmp_path, mixed(0), gradient_accumulation_steps=2).train(saved)
    (later := trainer_of(tmp_path, mixed(0), options={"strict": False}, gradient_accumulation_steps=2)).train(saved)
    assert len(later.model.seen) == 24 and min(later.model.seen) >= 0


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda data: data.loader(4), {"per_device_train_batch_size": 2}, "and the loader's is 4"),
        (lambda data: data.loader(4), {"options": {"data_collator": list}}, "as collate="),
        (lambda data: data.loader(4, rank=0, world_size=2), {}, "has 1 replicas"),
        (lambda data: data.stream(4), {}, "needs max_steps"),
        (lambda data: data.stream(4, steps=3), {"max_steps": 9}, "needs 9 batches"),
        (lambda data: data, {"train_sampling_strategy": "group_by_length"}, "pass a loader"),
    ],
)
def test_arguments_that_disagree_are_refused(data, tmp_path, make, options, message):
    with pytest.raises(smr.ShardmrError, match=message):
        trainer_of(tmp_path, make(data), **options).train()


def test_a_stored_position_goes_on_and_a_checkpoint_without_one_is_refused(data, tmp_path):
    def resumed(callbacks):
        file = tmp_path / "run/checkpoint-3/trainer_state.json"
        state = json.loads(file.read_text())
        state["stateful_callbacks"].pop("ShardmrPosition", None)
        file.write_text(json.dumps({**state, "stateful_callbacks": state["stateful_callbacks"] | callbacks}))
        (trainer := trainer_of(tmp_path, numbers.loader(4, **HERE), max_steps=8)).train(str(file.parent))
        return trainer.model.seen

    stored = json.loads((ROOT / "tests/fixtures/v3/trainer-1.json").read_text())
    numbers = smr.from_items([{"labels": n} for n in range(40)])
    trainer_of(tmp_path, data.loader(4, **HERE), max_steps=3).train()
    with pytest.raises(smr.ShardmrError, match="ignore_data_skip=True"):
        resumed({})
    assert resumed({"ShardmrPosition": stored["saved"]}) == stored["then"]


def test_a_dataset_trains_on_every_sample_and_an_epochs_checkpoint_takes_another_batch_size(data, tmp_path):
    options = {"num_train_epochs": 2, "save_strategy": "epoch"}
    (first := trainer_of(tmp_path, data, per_device_train_batch_size=4, **options)).train()
    (later := trainer_of(tmp_path, data, per_device_train_batch_size=5, **options)).train(
        str(tmp_path / "run/checkpoint-11")
    )
    assert sorted(first.model.seen) == sorted([*range(42)] * 2) and 30 < len(later.model.seen) == len(
        set(later.model.seen)
    )
    assert first.predict(data.loader(4, **HERE)).predictions.tolist() == [*range(42)]


def test_a_stock_collator_works_in_a_loader():
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer(), pad_token="[UNK]")
    texts = smr.from_items([{"input_ids": [5] * n} for n in (1, 3)])
    (batch,) = texts.loader(2, shuffle=False, collate=transformers.DataCollatorWithPadding(tokenizer), **HERE)
    assert batch["attention_mask"].tolist() == [[1, 0, 0], [1, 1, 1]]
