"""A run that is kept on disk: what a checkpoint holds, and how it gets from and to the ranks."""

import time
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from onward.errors import OnwardError, OnwardWarning
from onward.frontend.export import export
from onward.frontend.nn.module import state_names
from onward.frontend.state import Buffer
from onward.frontend.trace import NeedsDataError
from onward.frontend.weights import save_weights
from onward.ir.types import FLOATS
from onward.runtime import World
from onward.training.checkpoint.files import Checkpoint
from onward.training.checkpoint.run_folder import WEIGHTS_FILE, RunFolder
from onward.training.checkpoint.snapshot import MODEL, TRAINER, Arrays, capture, restore
from onward.training.feeds import Feed, short_digest
from onward.training.progress import Progress
from onward.training.report import Report
from onward.training.step.state import RESIDUAL
from onward.training.step.stepper import Stepper

_STATE, _BEST = "state", "best"
_OLD_GUESSES = (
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

        `notes` is JSON that the caller will want from the checkpoint before it resumes.
        """
        self.folder, self.report = folder, report
        self.exported_at = time.monotonic()
        self._stepper, self._world, self._metadata = stepper, stepper.world, metadata
        self._identity = _identity(stepper, feed)
        self._settings, self._notes = dict(settings), dict(notes)

    def open(self, *, resume: bool) -> tuple[Progress, Arrays] | None:
        """Restores the trainer, and returns the progress and the best weights, if there is a checkpoint."""
        parts: dict[str, Arrays] = {}

        def read() -> dict[str, Any] | None:
            self.folder.claim(resume=resume)
            checkpoint = self.folder.checkpoints.load()
            if checkpoint is None:
                return None
            _require_adapters(self._stepper, checkpoint.parts[_STATE])
            self._compare(checkpoint.facts)
            self.folder.reset_metrics(checkpoint.facts["progress"]["history"])
            self.report.restore(checkpoint.parts[_STATE])
            self.report.write(Progress.from_json(checkpoint.facts["progress"]))
            parts.update(checkpoint.parts)
            return checkpoint.facts

        facts = self._world.on_rank_zero(read)
        if facts is None:
            return None
        parts = _broadcast(parts, self._world)
        progress, state = Progress.from_json(facts["progress"]), parts[_STATE]
        if facts["world_size"] == self._world.world_size:
            state |= parts.get(f"rank{self._world.global_rank}", {})
        else:
            state = _joined(parts, facts["world_size"], self._world.world_size)
        restore(self._stepper, state, progress.updates)
        return progress, parts.get(_BEST, {})

    def save(self, state: Arrays, progress: Progress, best: Arrays) -> None:
        facts = {
            "identity": self._identity,
            "settings": self._settings,
            "world_size": self._world.world_size,
            "progress": progress.to_json(),
            "notes": self._notes,
        }
        others = _gather_differences(state, self._world)

        def write() -> None:
            whole = state | capture(self._stepper, frozen=True) | self.report.stored
            parts = {_STATE: whole, _BEST: best, **others}
            self.folder.checkpoints.save(Checkpoint(facts, {k: part for k, part in parts.items() if part}))

        self._world.on_rank_zero(write)

    def log(self, progress: Progress) -> None:
        """After an epoch."""

        def write() -> None:
            self.folder.append_metrics(progress.history[-1])
            self.report.write(progress)

        self._world.on_rank_zero(write)

    def export(self, example: Any) -> None:
        def write() -> None:
            try:
                export(self._stepper.model, self.folder.model, example=example, metadata=self._metadata)
            except NeedsDataError:
                save_weights(self._stepper.model, self.folder.path / WEIGHTS_FILE)
                message = f"A `forward` that looks at its data has no graph. The run has only {WEIGHTS_FILE}."
                warnings.warn(message, OnwardWarning, stacklevel=2)

        self._stepper.flush()  # the ranks' models become one
        self._world.on_rank_zero(write)
        self.exported_at = time.monotonic()

    def _compare(self, facts: Mapping[str, Any]) -> None:
        if changes := _changes(facts["identity"], self._identity):
            read_otherwise = "notes" not in facts and facts["identity"]["data"] != self._identity["data"]
            raise OnwardError(
                f"{self.folder.path} holds another run: {changes}. Resume it as it was started, or choose "
                f"another folder.{_OLD_GUESSES if read_otherwise else ''}"
            )
        if changes := _changes(facts["settings"], self._settings):
            warnings.warn(f"The run goes on with other settings: {changes}.", OnwardWarning, stacklevel=2)


def _require_adapters(stepper: Stepper, stored: Arrays) -> None:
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
    states, loss = state_names(stepper.model), stepper.loss
    layout = sorted((name, state.dtype.name, state.shape) for state, name in states.items())
    return {
        "model": f"{len(states)} tensors ({short_digest(repr(layout).encode())})",
        "data": feed.describe(),
        "optimizer": type(stepper.optimizer).__name__,
        "loss": getattr(loss, "__name__", type(loss).__name__),
        "seed": int(stepper.state.seed.numpy()),
    }


def _gather_differences(state: Arrays, world: World) -> dict[str, Arrays]:
    """On rank 0, what each other rank holds of its own, such as residuals and running statistics."""
    if world.world_size == 1:
        return {}
    first, *others = world.share({name: zlib.crc32(array.tobytes()) for name, array in state.items()})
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
            joined[name] = np.mean([array, *(other[name] for other in others)], 0, np.float64).astype(
                array.dtype
            )
        if name.startswith(TRAINER + RESIDUAL):
            joined[name] = joined[name] * (saved_ranks / ranks)
    return joined


def _broadcast(parts: dict[str, Arrays], world: World) -> dict[str, Arrays]:
    """The ranks need not share a file system."""
    if world.world_size == 1:
        return parts
    types = {part: {k: (a.dtype.name, a.shape) for k, a in arrays.items()} for part, arrays in parts.items()}
    return {
        part: {
            name: world.broadcast(parts[part][name] if parts else np.empty(shape, dtype))
            for name, (dtype, shape) in layout.items()
        }
        for part, layout in world.share(types)[0].items()
    }
