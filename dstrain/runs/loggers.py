"""Copy the metrics to TensorBoard and to Weights & Biases, from a thread that training never waits for."""

import logging
import queue
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from dstrain.config.schema import Config
from dstrain.errors import first_line
from dstrain.extras import require
from dstrain.runs.folder import RunFolder
from dstrain.storage import atomic

log = logging.getLogger(__name__)

Write = Callable[[int, dict[str, float]], None]
"""Logs one step to a service, given the step's number and its values by name."""
Service = Callable[[Config, RunFolder, int], AbstractContextManager[Write]]
"""Opens a logging service, given the config, the run folder and the number of steps already finished."""

_PATIENCE_SECONDS = 30
"""How long `Logger.close` waits for queued metrics to be sent. The run is saved by then."""


@contextmanager
def external_loggers(config: Config, folder: RunFolder, done: int) -> Iterator[list["Logger"]]:
    """Yield a `Logger` for each service that the config turns on. `done` steps are already finished."""
    wanted = {
        "TensorBoard": (config.logging.tensorboard, _tensorboard),
        "W&B": (config.logging.wandb, _wandb),
    }
    loggers = [Logger(name, service, config, folder, done) for name, (on, service) in wanted.items() if on]
    try:
        yield loggers
    finally:
        for logger in loggers:
            logger.close()


class Logger:
    """A queue and a thread that forward metrics to one service. If the service fails, training goes on."""

    def __init__(self, name: str, service: Service, config: Config, folder: RunFolder, done: int) -> None:
        self._name = name
        self._waiting: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=[service(config, folder, done)], daemon=True)
        self._thread.start()

    def send(self, metrics: dict[str, Any]) -> None:
        """Queue a step's metrics without blocking. They must include `step`, and only numbers are logged."""
        if self._thread.is_alive():
            self._waiting.put(dict(metrics))

    def close(self) -> None:
        """Wait up to `_PATIENCE_SECONDS` for the queued metrics to be sent and the service to close."""
        self._waiting.put(None)
        self._thread.join(_PATIENCE_SECONDS)
        if self._thread.is_alive():
            log.warning(f"{self._name} does not answer, and may lack some steps. metrics.jsonl has them all.")

    def _serve(self, service: AbstractContextManager[Write]) -> None:
        try:
            with service as write:
                while metrics := self._waiting.get():
                    step = metrics.pop("step")
                    write(step, {key: float(x) for key, x in metrics.items() if isinstance(x, int | float)})
        except Exception as error:
            log.warning(f"Training goes on without {self._name}: {first_line(error)}")


@contextmanager
def _tensorboard(config: Config, folder: RunFolder, done: int) -> Iterator[Write]:
    require("tensorboard", "logging.tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    # The purge hides the steps that an earlier start logged after its last checkpoint.
    with SummaryWriter(folder.path / "tensorboard", purge_step=done and done + 1, flush_secs=30) as writer:
        yield write


@contextmanager
def _wandb(config: Config, folder: RunFolder, done: int) -> Iterator[Write]:
    require("wandb", "logging.wandb")
    import wandb

    if not (identity := folder.path / "wandb-id.txt").exists():
        atomic.write_text(identity, uuid.uuid4().hex)
    entity, _, project = str(config.logging.wandb).rpartition("/")
    with wandb.init(
        entity=entity or None,
        project=project,
        id=identity.read_text().strip(),
        resume="allow",
        name=folder.path.name,
        dir=folder.path,
        settings=wandb.Settings(console="off"),
    ) as run:
        run.config.update(config.model_dump(mode="json"), allow_val_change=True)
        run.define_metric("*", step_metric="step")  # W&B's own step cannot go back to a checkpoint
        yield lambda step, values: run.log({"step": step, **values})
