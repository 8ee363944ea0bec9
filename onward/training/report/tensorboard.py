"""A run's metrics as TensorBoard events."""

import time
from pathlib import Path

from onward.errors import OnwardError
from onward.training.progress import Metrics

_EVENTS = "events.out.tfevents.{}.onward"


class EventLog:
    """Writes without tensorboardX's own thread, which would hide a full disk from the run."""

    def __init__(self, folder: Path) -> None:
        try:
            from tensorboardX import RecordWriter
            from tensorboardX.proto.event_pb2 import Event
        except ImportError:
            raise OnwardError(
                "--tensorboard (`tensorboard=True`) needs an extra: pip install 'onward[tensorboard]'"
            ) from None
        self._folder, self._event, self._open = folder.absolute(), Event, RecordWriter
        self._writer: RecordWriter | None = None
        self._logged = 0

    def write(self, history: list[Metrics]) -> None:
        """The first call replaces the events from before a resume, so that each epoch appears once."""
        if self._writer is None:
            self._folder.mkdir(exist_ok=True)
            for path in self._folder.glob(_EVENTS.format("*")):
                path.unlink()
            self._writer = self._open(str(self._folder / _EVENTS.format(time.time_ns())))
            self._writer.write(self._event(file_version="brain.Event:2").SerializeToString())
        fresh, self._logged = history[self._logged :], len(history)
        clock = time.time() - sum(metrics["seconds"] for metrics in fresh)
        for metrics in fresh:
            clock += metrics["seconds"]
            values = [  # val_loss becomes loss/val
                {"tag": "/".join(reversed(key.split("_", 1))), "simple_value": value}
                for key, value in metrics.items()
                if key != "epoch" and value is not None
            ]
            event = self._event(wall_time=clock, step=metrics["epoch"], summary={"value": values})
            self._writer.write(event.SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
