"""What a training function gets on each rank."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardmr.common.arguments import checked_count
from shardmr.common.errors import UsageError
from shardmr.dataset import Dataset
from shardmr.loader.loader import Loader
from shardmr.loader.stream.stream import Stream
from shardmr.storage.location import Location
from shardmr.training import checkpoints, states

_Feed = TypeVar("_Feed", Loader, Stream)


@dataclass(eq=False, repr=False)
class TrainContext:
    """One rank's view of `shardmr.train`. `torch.distributed` is set up by the time that you get it."""

    dataset: Dataset
    device: torch.device
    rank: int
    world_size: int
    restarts: int
    """How many times the ranks have been started again."""
    _ranks: int
    _checkpoint: Location | None
    _notify: Callable[..., None]
    _loaders: list[Loader | Stream] = field(default_factory=list)
    _loader_states: list[dict[str, Any]] = field(default_factory=list)

    def loader(self, batch_size: int | None, *, dataset: Dataset | None = None, **options: Any) -> Loader:
        """This rank's loader, on its device. `save` and `restore` include it. Options are `Dataset.loader`'s.

        `batch_size` or `max_total` is for each of the ranks that were asked for. On fewer ranks the batches grow to keep each step.
        """
        if batch_size is None and isinstance(options.get("max_total"), int | float):
            options["max_total"] *= self._ranks / self.world_size
        else:
            batch_size = self._grown(batch_size)
        return self._kept((self.dataset if dataset is None else dataset).loader(batch_size, **self._on_device(options)))

    def stream(
        self, batch_size: int, steps: int | None = None, *, dataset: Dataset | None = None, **options: Any
    ) -> Stream:
        """The same for a stream. Options are `Dataset.stream`'s."""
        data = self.dataset if dataset is None else dataset
        return self._kept(data.stream(self._grown(batch_size), steps, **self._on_device(options)))

    def _grown(self, batch_size: int | None) -> int:
        total = checked_count("batch_size", batch_size) * self._ranks
        self._notify("batch", total)
        if total % self.world_size:
            raise UsageError(
                f"A global batch of {total} does not divide among the {self.world_size} ranks that are left."
            )
        return total // self.world_size

    def _on_device(self, options: dict[str, Any]) -> dict[str, Any]:
        return options if options.get("format") == "numpy" else {"device": self.device, **options}

    def _kept(self, loader: _Feed) -> _Feed:
        if len(self._loaders) < len(self._loader_states):
            loader.load_state_dict(self._loader_states[len(self._loaders)])
        self._loaders.append(loader)
        return loader

    def save(self, **things: Any) -> None:
        """Save these, the loaders' positions and the random generators, in one atomic step. Every rank must call it.

        Things with a `state_dict`, such as a model or an optimizer, are saved by that. Sharded tensors are put together,
        and whatever else differs between ranks is kept for each. Without `checkpoint=` this does nothing.

            context.save(model=model, optimizer=optimizer, best=0.93)
        """
        if self._checkpoint is None:
            return
        generators: list[Any] = [None] * self.world_size
        dist.all_gather_object(generators, checkpoints.generator_states(self.device))
        values = {name: thing for name, thing in things.items() if not hasattr(thing, "state_dict")}
        whole = {name: states.whole_state(name, thing) for name, thing in things.items() if name not in values}
        for name, value in {**values, **whole}.items():
            checkpoints.check_loadable(name, value)
        loaders = [loader.state_dict() for loader in self._loaders]
        ranks = {
            "states": {name: states.differences(state) for name, state in whole.items()},
            "values": states.differences(values),
            # Rank 0's state of a stream serves all, though another's may be worded differently.
            "loaders": states.differences([{} if "stream" in state else state for state in loaders]),
        }
        if self.rank == 0:
            content = {"states": whole, "values": values, "loaders": loaders, "generators": generators, "ranks": ranks}
            checkpoints.save(self._checkpoint, content)
        dist.barrier()

    def restore(self, **things: Any) -> dict[str, Any]:
        """Load the checkpoint, if there is one, into these things and the loaders. Returns the plain values saved.

        best = context.restore(model=model, optimizer=optimizer).get("best", 0)
        """
        content = None if self._checkpoint is None else checkpoints.load(self._checkpoint)
        if content is None:
            return {}
        if things.keys() != content["states"].keys():
            raise UsageError(
                f"The checkpoint in {self._checkpoint} holds the state of {sorted(content['states'])}, and restore was "
                f"given {sorted(things)}. Pass the same names as to save, or use another folder."
            )
        ranks, saved_on = content.get("ranks", {}), len(content["generators"])

        def own(what: str, state: Any, differing: list[Any] | None, may_share: bool) -> Any:
            if differing and saved_on != self.world_size and not may_share:
                raise UsageError(
                    f"In the checkpoint in {self._checkpoint}, {what} differs between its {saved_on} ranks, so it cannot go "
                    f"to {self.world_size}. Train on {saved_on} ranks."
                )
            return (
                states.with_differences(state, differing[self.rank])
                if differing and saved_on == self.world_size
                else state
            )

        for name, thing in things.items():
            thing, differing = states.unwrapped(thing), ranks.get("states", {}).get(name, [])
            may_share = states.differs_only_in_buffers(thing, differing)
            states.load_state(thing, own(name, content["states"][name], differing, may_share))
        self._loader_states = own("a loader's position", content["loaders"], ranks.get("loaders"), False)
        for loader, state in zip(self._loaders, self._loader_states, strict=False):
            loader.load_state_dict(state)
        if self.rank < len(content["generators"]):
            checkpoints.set_generator_states(content["generators"][self.rank], self.device)
        return own("a value", content["values"], ranks.get("values"), True)

    def report(self, **metrics: Any) -> None:
        """Send numbers to the caller of `train`, who sees rank 0's as they come and gets all of them at the end."""
        plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in metrics.items()}
        if not all(isinstance(value, int | float | str | list | None) for value in plain.values()):
            raise UsageError(f"Metrics must be numbers, tensors or text, and these are {metrics!r}.")
        self._notify("metrics", plain)
