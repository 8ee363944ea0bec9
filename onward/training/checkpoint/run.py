"""A run that is kept on disk: what a checkpoint holds, and how it gets from and to the ranks."""

import time
import zlib
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from onward.errors import OnwardError, warn
from onward.frontend.export import export
from onward.frontend.imported.adapters import ADAPTERS_FILE, adapters_of, save_adapters
from onward.frontend.imported.model import quantized_weights
from onward.frontend.nn.module import Module, state_names
from onward.frontend.state import Buffer, State
from onward.frontend.trace import NeedsDataError
from onward.frontend.weights import save_weights
from onward.ir import Array
from onward.ir.types import FLOATS
from onward.runtime import World
from onward.training.checkpoint.files import Files
from onward.training.checkpoint.run_folder import WEIGHTS_FILE, RunFolder
from onward.training.checkpoint.snapshot import MODEL, TRAINER, Arrays, restore, stored_state
from onward.training.checkpoint.sources import Sources, is_left_out
from onward.training.feeds import Feed, short_digest
from onward.training.progress import Progress
from onward.training.report import Report
from onward.training.step.state import RESIDUAL
from onward.training.step.stepper import Stepper

_STATE, _BEST = "state", "best"
_OLD_READER_HINT = (
    " An earlier Onward began it, and may have read dates or codes otherwise. To read them so in Python, "
    "give `load_dataset` the `DataInfo` that the run's model.onnx stores under 'onward.data', as `like=`."
)


class Run:
    """All ranks make the same calls, and rank 0 alone touches the folder."""

    def __init__(
        self,
        stepper: Stepper,
        folder: RunFolder,
        feed: Feed,
        settings: Mapping[str, Any],
        metadata: Mapping[str, str],
        report: Report,
        notes: Mapping[str, Any],
    ) -> None:
        """`settings` may change when the run is resumed; what `_identity` lists may not.

        `notes` is JSON that the caller can read back from the checkpoint before it resumes.
        """
        self.folder, self.report = folder, report
        self.exported_at = time.monotonic()
        self._stepper, self._world, self._metadata = stepper, stepper.world, metadata
        self._identity, self._sources = _identity(stepper, feed), Sources(stepper.model)
        self._settings, self._notes = dict(settings), dict(notes)

    def open(self, *, resume: bool) -> tuple[Progress, Arrays] | None:
        """Restores the trainer, and returns the progress and the best weights, if there is a checkpoint."""
        files: Files = {}  # stays empty on the other ranks

        def read() -> dict[str, Any] | None:
            self.folder.claim(resume=resume)
            if (checkpoint := self.folder.checkpoints.load()) is None:
                return None
            facts, opened = checkpoint
            _require_adapters(self._stepper, set(opened[_STATE].keys()))
            self._compare(facts)
            files.update(opened)
            return facts

        def rewrite_results() -> None:
            self.folder.reset_metrics(progress.history)
            self.report.restore(parts[_STATE])
            self.report.write(progress)

        facts = self._world.on_rank_zero(read)
        if facts is None:
            return None
        mismatches = self._world.share(self._sources.mismatch(facts.get("sources", [])))
        if mismatch := next(filter(None, mismatches), None):
            raise OnwardError(f"The run in {self.folder.path} cannot be resumed: {mismatch}")
        progress = Progress.from_json(facts["progress"])
        parts = self._receive(files, facts["world_size"])
        self._world.on_rank_zero(rewrite_results)
        if facts["world_size"] == self._world.world_size:
            state = parts[_STATE] | parts.get(f"rank{self._world.global_rank}", {})
        else:
            state = _joined(parts, facts["world_size"], self._world.world_size)
        restore(self._stepper, state, progress.updates)
        return progress, parts.get(_BEST, {})

    def save(self, snapshot: Arrays, progress: Progress, best: Arrays) -> None:
        """`snapshot` has the state that a step changes. Frozen state is written from where it is held."""
        others = _gather_differences(snapshot, self._world)

        def write() -> None:
            facts = {
                "identity": self._identity,
                "settings": self._settings,
                "world_size": self._world.world_size,
                "progress": progress.to_json(),
                "notes": self._notes,
                "sources": self._sources.describe(),
            }
            frozen = {
                name: np.asarray(state.elements(), state.dtype, order="C")
                for name, state in stored_state(self._stepper.state).items()
                if state.frozen and not is_left_out(state)
            }
            parts = {_STATE: snapshot | frozen | self.report.stored, _BEST: best, **others}
            self.folder.checkpoints.save(facts, {name: part for name, part in parts.items() if part})

        self._world.on_rank_zero(write)

    def log(self, progress: Progress) -> None:
        """Writes the metrics of the epoch that has just ended, and the report."""

        def write() -> None:
            self.folder.append_metrics(progress.history[-1])
            self.report.write(progress)

        self._world.on_rank_zero(write)

    def export(self, example: Any) -> None:
        def write() -> None:
            self.folder.write_companions()
            if adapters := adapters_of(self._stepper.model):
                save_adapters(adapters, self.folder.path / ADAPTERS_FILE)
            try:
                export(self._stepper.model, self.folder.model, example=example, metadata=self._metadata)
            except NeedsDataError:
                save_weights(self._stepper.model, self.folder.path / WEIGHTS_FILE)
                message = f"A `forward` that looks at its data has no graph. The run has only {WEIGHTS_FILE}."
                warn(message)

        self._stepper.flush()  # afterwards all ranks hold the same model
        self._world.on_rank_zero(write)
        self.exported_at = time.monotonic()

    def _receive(self, files: Files, saved_ranks: int) -> dict[str, Arrays]:
        """The tensors that this rank needs. Frozen state is assigned as it comes, to keep no second copy."""
        frozen = {name: state for name, state in stored_state(self._stepper.state).items() if state.frozen}
        own = (_STATE, _BEST, f"rank{self._world.global_rank}")
        parts: dict[str, Arrays] = {}
        for part, name, array in _broadcast(files, self._world):
            if name in frozen and part != _BEST:
                if part == _STATE:  # all ranks get rank 0's, since no later step would align them
                    frozen[name].assign(array)
            elif part in own or saved_ranks != self._world.world_size:
                parts.setdefault(part, {})[name] = array
        return parts

    def _compare(self, facts: Mapping[str, Any]) -> None:
        model, identity = self._stepper.model, self._identity
        quantized = quantized_weights(model).values()
        # In an earlier release quantised weights were no state, and the file still has them as they were.
        if facts["identity"].get("model") == (without := _layout(model, leaving_out=set(quantized))):
            identity = identity | {"model": without}
        if changes := _changes(facts["identity"], identity):
            read_differently = "notes" not in facts and facts["identity"]["data"] != self._identity["data"]
            raise OnwardError(
                f"{self.folder.path} holds another run: {changes}. Resume it as it was started, or choose "
                f"another folder.{_OLD_READER_HINT if read_differently else ''}"
            )
        if changes := _changes(facts["settings"], self._settings):
            warn(f"The run goes on with other settings: {changes}.")


def _require_adapters(stepper: Stepper, stored: set[str]) -> None:
    """An earlier release gave LoRA adapters to fixed filters too."""
    for state, name in state_names(stepper.model).items():
        if isinstance(state, Buffer) and f"{MODEL}{name}.lora_A" in stored:
            raise OnwardError(
                f"The run has trained adapters on {name!r}, which is a constant by default. To resume it, "
                f"`unfreeze` that name (--unfreeze)."
            )


def _changes(stored: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    changed = [key for key in now if key in stored and stored[key] != now[key]]
    return "; ".join(
        f"its {key.replace('_', ' ')} was {stored[key]}, and is now {now[key]}" for key in changed
    )


def _identity(stepper: Stepper, feed: Feed) -> dict[str, Any]:
    loss = stepper.loss
    return {
        "model": _layout(stepper.model),
        "data": feed.describe(),
        "optimizer": type(stepper.optimizer).__name__,
        "loss": getattr(loss, "__name__", type(loss).__name__),
        "seed": int(stepper.state.seed.numpy()),
    }


def _layout(model: Module, leaving_out: Container[State] = ()) -> str:
    states = state_names(model).items()
    layout = sorted(
        (name, state.dtype.name, state.shape) for state, name in states if state not in leaving_out
    )
    return f"{len(layout)} tensors ({short_digest(repr(layout).encode())})"


def _gather_differences(state: Arrays, world: World) -> dict[str, Arrays]:
    """On rank 0, the state in which each other rank differs, such as residuals and running statistics."""
    if world.world_size == 1:
        return {}
    checksums = {name: zlib.crc32(array.reshape(-1).view(np.uint8).data) for name, array in state.items()}
    first, *others = world.share(checksums)
    parts: dict[str, Arrays] = {f"rank{rank}": {} for rank in range(1, world.world_size)}
    for name in first:
        if all(name in sums for sums in others) and any(sums[name] != first[name] for sums in others):
            gathered = world.gather(state[name])
            for part, array in zip(parts.values(), () if gathered is None else gathered[1:], strict=False):
                part[name] = np.asarray(array)
    return parts


def _joined(parts: dict[str, Arrays], saved_ranks: int, ranks: int) -> Arrays:
    """One state for another number of ranks: the mean of the saved ones, with residuals of the same sum."""
    first = parts[_STATE]
    others = [parts.get(f"rank{rank}", {}) for rank in range(1, saved_ranks)]
    joined = dict(first)
    for name, array in first.items():
        if array.dtype in FLOATS and any(name in other for other in others):
            mean = np.mean([array, *(other[name] for other in others)], 0, np.float64)
            joined[name] = mean.astype(array.dtype)
        if name.startswith(TRAINER + RESIDUAL):
            joined[name] = joined[name] * (saved_ranks / ranks)
    return joined


def _broadcast(files: Files, world: World) -> Iterator[tuple[str, str, Array]]:
    """Each part, name and tensor of rank 0's files, one at a time. The ranks need not share a file system."""
    for part, names in world.share({part: file.keys() for part, file in files.items()})[0].items():
        for name in names:
            array = files[part].get_tensor(name) if files else np.empty(0)
            shape, dtype = world.share([array.shape, array.dtype.name])[0]
            yield part, name, world.broadcast(array if files else np.empty(shape, dtype))
