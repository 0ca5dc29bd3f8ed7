"""Lightning's count of batches and a feed's position stay in line."""

import lightning
import pytest
import torch
from support import held_before_its_last_shard, make_shards

import shardmr as smr

HERE = {"workers": 0}
pytestmark = pytest.mark.filterwarnings("ignore")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated = torch.nn.Linear(1, 1), {}, []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)

    def training_step(self, batch, _):
        batch = {"cls": torch.cat([own["cls"] for own in batch])} if isinstance(batch, list) else batch
        self.trained.setdefault(self.current_epoch, []).extend(batch["cls"].tolist())
        return self.layer(batch["cls"].float()[:, None]).sum()

    def on_validation_epoch_start(self):
        self.validated.append([])

    def validation_step(self, batch, _):
        self.validated[-1] += batch["cls"].tolist()


def fit(train, val=None, path=None, module=None, **options):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    trainer = lightning.Trainer(accelerator="cpu", **quiet | options)
    trainer.fit(module := module or Module(), train, val, ckpt_path=path)
    return trainer, module


@pytest.fixture
def data(tmp_path):
    return smr.read(make_shards(tmp_path / "in", [100, 100])).decode()


@pytest.mark.parametrize("checks", [1, 2])
def test_epochs_of_other_lengths_are_whole_and_validated(data, checks):
    def make():
        ids = data.map(lambda sample: {"ids": [sample["cls"]] * (8 + sample["cls"] * 37 % 30)})
        return (
            ids.pack_sequences("ids", 64, limits={"ids": 63}).map(lambda row: {"cls": row["ids"][0]}).loader(2, **HERE)
        )

    plain = make()
    wanted = [[batch["cls"].tolist() for batch in plain] for _ in range(5)]
    assert min(map(len, wanted)) < max(map(len, wanted))
    for pick in (min, max):
        loader = make()
        loader.set_epoch(wanted.index(pick(wanted, key=len)))  # Lightning reads this epoch's length
        _, module = fit(
            loader, data.loader(200, **HERE), max_epochs=5, num_sanity_val_steps=0, val_check_interval=1 / checks
        )
        assert list(module.trained.values()) == [[n for batch in epoch for n in batch] for epoch in wanted]
        assert len(module.validated) == 5 * checks


@pytest.mark.parametrize("kind", ["loader", "stream"])
def test_a_new_run_and_each_validation_start_over(data, kind):
    def make():
        return data.loader(20, **HERE) if kind == "loader" else data.stream(20, steps=10, **HERE)

    train, val, wanted = make(), make(), [n for batch in make() for n in batch["cls"].tolist()]
    fit(train, val, fast_dev_run=3)
    _, module = fit(train, val, max_epochs=1, val_check_interval=5)
    assert module.trained == {0: wanted} and module.validated == [wanted[:40], wanted, wanted]


def test_a_batch_that_was_only_taken_early_is_not_saved(data, tmp_path):
    wanted = [n for batch in data.stream(4, steps=9, **HERE) for n in batch["cls"].tolist()]
    trainer, first = fit(stream := data.stream(4, **HERE), max_steps=5)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    _, later = fit(data.stream(4, **HERE), path=tmp_path / "last.ckpt", max_steps=9)
    assert (
        stream.step == 5 and [n for module in (first, later) for own in module.trained.values() for n in own] == wanted
    )
    with held_before_its_last_shard(
        smr.from_items([{"cls": 0}] * 60, samples_per_shard=10), tmp_path / "job", 6
    ) as running:
        fit(loader := running.decode().loader(2, **HERE), max_steps=3)
        assert loader.state_dict()["step"] == 3


def test_a_version_without_a_private_name_is_refused(data, monkeypatch):
    monkeypatch.delattr(lightning.pytorch.utilities.CombinedLoader, "limits")
    monkeypatch.setattr(
        lightning.pytorch.utilities.CombinedLoader,
        "__setattr__",
        lambda self, name, value: name == "limits" or object.__setattr__(self, name, value),
    )
    with pytest.raises(
        smr.ShardmrError, match=r'lightning has no "fit_loop._combined_loader.limits".*Install lightning'
    ):
        fit(data.loader(20, **HERE), max_epochs=1)


def in_order(*modules):
    return [n for module in modules for epoch in module.trained.values() for n in epoch]


@pytest.mark.parametrize("end", [{"max_epochs": 3}, {"max_steps": 9}])
@pytest.mark.parametrize("kind", ["same", "accumulating", "two loaders"])
def test_every_checkpoint_resumes_exactly(tmp_path, kind, end):
    def make(times=1):
        data = smr.from_items([{"cls": n} for n in range(12)])
        loader = data.loader(4 // times, accumulate=times, **HERE)
        return [loader, data.take(8).loader(4, **HERE)] if kind == "two loaders" else loader

    val, saving = (
        smr.from_items([{"cls": 0}]).loader(1, drop_last=False, **HERE),
        lightning.pytorch.callbacks.ModelCheckpoint,
    )
    callbacks = [
        saving(tmp_path, "step {step}", every_n_train_steps=1, save_top_k=-1),
        saving(tmp_path, "epoch {step}", save_top_k=-1, save_on_train_epoch_end=True),
        saving(tmp_path, "validation {step}", save_top_k=-1, save_on_train_epoch_end=False, every_n_epochs=2),
    ]
    wanted = in_order(fit(make(), val, callbacks=callbacks, enable_checkpointing=True, **end)[1])
    times, size = 2 if kind == "accumulating" else 1, len(wanted) // 9
    for file in tmp_path.glob("*=[1-7].ckpt"):
        _, module = fit(make(times), val, path=file, accumulate_grad_batches=times, **end)
        assert in_order(module) == wanted[size * int(file.stem[-1]) :], file.name


@pytest.mark.parametrize("kind", ["loader", "stream"])
def test_a_run_that_stopped_or_failed_in_mid_epoch_goes_on_there(data, tmp_path, kind):
    class Failing(Module):
        def training_step(self, batch, number):
            return 1 / 0 if self.global_step == 6 else super().training_step(batch, number)

    def make():
        return getattr(data, kind)(50, **HERE)

    wanted, (trainer, stopped) = in_order(fit(make(), max_steps=14)[1]), fit(make(), max_steps=6)
    trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    with pytest.raises(ZeroDivisionError):
        saving = lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path, "failed")
        fit(
            make(),
            module=Failing(),
            max_steps=14,
            callbacks=[saving],
            enable_checkpointing=True,
            default_root_dir=tmp_path,
        )
    for name in ("stopped", "failed"):
        assert in_order(stopped, fit(make(), path=tmp_path / f"{name}.ckpt", max_steps=14)[1]) == wanted, name


def test_feeds_that_would_repeat_or_end_unseen_are_refused(data):
    class Reloading(Module):
        def train_dataloader(self):
            return data.stream(4, **HERE)

    with pytest.raises(smr.ShardmrError, match="same batches as that of an earlier epoch"):
        fit(None, module=Reloading(), max_epochs=2, limit_train_batches=2, reload_dataloaders_every_n_epochs=1)
    with pytest.raises(smr.ShardmrError, match="ends the stream for good"):
        fit(data.stream(4, steps=2, **HERE), max_epochs=2)
    with pytest.raises(smr.ShardmrError, match="Make one for each"):
        fit(loader := data.loader(20, **HERE), loader, max_epochs=1, val_check_interval=2)
