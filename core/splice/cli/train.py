"""`splice train`: epochs over the arrays of an .npz file."""

from __future__ import annotations

import hashlib
import signal
import threading
import time
import zipfile
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from splice.errors import InvalidArgument, NoSuchFile
from splice.options import SessionOptions
from splice.runtime.ports import Port
from splice.system.wording import listed, suggestion
from splice.training import TrainingSession
from splice.training.losses import LOSSES

SECONDS_PER_CHECKPOINT = 120
# The arguments that must be the same when a run is resumed.
_FIXED = ("loss", "optimizer", "learning_rate", "momentum", "trainable", "batch_size", "validation", "labels", "seed")


@dataclass(frozen=True)
class Data:
    """The examples: an array for each input, and perhaps the labels, with one row per example."""

    feeds: Mapping[str, NDArray[Any]]
    labels: NDArray[Any] | None

    def __len__(self) -> int:
        return len(next(iter(self.feeds.values())))

    def rows(self, chosen: NDArray[np.int64]) -> tuple[dict[str, NDArray[Any]], NDArray[Any] | None]:
        """The feeds and the labels of the chosen examples."""
        feeds = {name: array[chosen] for name, array in self.feeds.items()}
        return feeds, None if self.labels is None else self.labels[chosen]


def train(arguments: Namespace) -> None:
    checkpoint = arguments.checkpoint or arguments.output.with_name(f"{arguments.output.name}.ckpt")
    for path in (arguments.output, checkpoint):
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidArgument(f"{path} cannot be written. Name a file in a folder that exists.")
    arrays = _read(arguments.data)
    session = _open(arguments, checkpoint)
    ports, settings = session._live().inputs, session._settings
    data = _match(arrays, ports, arguments)

    # A model that fixes its batch size gets a virtual batch, and never sees the rows that do not fill one.
    fixed = next((port.shape[0] for port in ports.values() if port.shape and isinstance(port.shape[0], int)), 0)
    size, every = (fixed, max(arguments.batch_size // fixed, 1)) if fixed else (arguments.batch_size, 1)
    min_rows = fixed or (2 if settings.normalising else 1)  # One row has no variance.
    order = np.random.default_rng(arguments.seed).permutation(len(data))
    held_out, training = np.split(order, [round(len(data) * arguments.validation)])
    count = len(_batches(training, size, min_rows))
    if not count:
        raise InvalidArgument(
            f"{len(training)} rows are left for training, and a step takes {min_rows}. Give more rows."
        )
    if every != settings.virtual_batch:
        session.setup_virtual_batch(every)

    def validate(label: str) -> None:
        if figures := _figures(session, data, _batches(held_out, size, fixed or 1)):
            print(f"{label}validation {figures}", flush=True)
        elif label.startswith("Epoch"):
            print(label.rstrip(", "), flush=True)

    if settings.steps:
        print(f"Resuming from {checkpoint}, at step {settings.steps} of {count * arguments.epochs}")
    else:
        validate("Before training: ")
    with _stoppable() as stop:
        for epoch in range(settings.steps // count, arguments.epochs):
            shuffled = np.random.default_rng([arguments.seed, epoch]).permutation(training)
            title, losses, saved = f"Epoch {epoch + 1}/{arguments.epochs}", [], time.monotonic()
            done = settings.steps % count
            left = _batches(shuffled, size, min_rows)[done:]
            bar = tqdm(left, desc=title, total=count, leave=False, initial=done, unit="step", disable=None)
            for rows in bar:
                losses.append(session.step(*data.rows(rows)))
                bar.set_postfix(loss=f"{np.mean(losses[-20:]):.4f}", refresh=False)
                if stop.is_set() or time.monotonic() > saved + SECONDS_PER_CHECKPOINT:
                    session.export(checkpoint, "train")
                    saved = time.monotonic()
                if stop.is_set():
                    bar.close()
                    print(f"Stopped. Run the command again with --resume to go on from {checkpoint}.")
                    raise KeyboardInterrupt
            validate(f"{title}: loss {np.mean(losses):.4f}, ")
            session.export(checkpoint, "train")
    session.export(arguments.output, "inference", "weight" if arguments.quantize else None)
    if not arguments.checkpoint:
        checkpoint.unlink(missing_ok=True)
    print(f"Wrote {arguments.output}")


def _open(arguments: Namespace, checkpoint: Path) -> TrainingSession:
    """A new session, or the checkpoint's if the command resumes with the same model, data and settings."""
    options = SessionOptions(intra_op_num_threads=arguments.threads or 0)
    command = {name: getattr(arguments, name) for name in _FIXED}
    if not checkpoint.exists():
        session = TrainingSession(
            arguments.model,
            arguments.loss,
            arguments.optimizer,
            arguments.learning_rate,
            arguments.trainable,
            arguments.device,
            momentum=arguments.momentum,
            seed=arguments.seed,
            sess_options=options,
            providers=arguments.provider,
        )
        session._settings.command = command | {"model": _digest(arguments.model), "data": _digest(arguments.data)}
        return session
    if not arguments.resume:
        raise InvalidArgument(f"{checkpoint} holds an earlier run. Go on with --resume, or delete it.")
    session = TrainingSession.load(
        checkpoint, device=arguments.device, sess_options=options, providers=arguments.provider
    )
    command |= {"model": _digest(arguments.model), "data": _digest(arguments.data)}
    if changed := [name for name, value in command.items() if session._settings.command.get(name) != value]:
        raise InvalidArgument(
            f"{checkpoint} was written with another {changed[0].replace('_', ' ')}. Use the same, or delete it."
        )
    return session


def _digest(path: str | Path) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InvalidArgument(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def _read(path: Path) -> dict[str, NDArray[Any]]:
    if not path.exists():
        raise NoSuchFile(f"The data {path} does not exist. Check the path.")
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not one, or is cut short")
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except Exception as error:  # zipfile, zlib and numpy each have several ways to object.
        raise InvalidArgument(
            f"{path} cannot be read as an .npz file of numbers: {error}. Save it with np.savez."
        ) from None


def _match(arrays: dict[str, NDArray[Any]], ports: Mapping[str, Port], arguments: Namespace) -> Data:
    """Tell the inputs and the labels among a file's arrays. A lone spare array stands in for a lone missing input."""
    path, key = arguments.data, arguments.labels
    spare = [name for name in arrays if name not in ports]
    if arguments.loss in LOSSES and not key:
        key = next((name for name in ("labels", "label", "y", "targets", "target") if name in spare), None)
        if not key and (len(spare) != 1 or not ports.keys() <= arrays.keys()):
            raise InvalidArgument(f"{path} holds {listed(arrays)}. Name the labels among them with --labels.")
        key = key or spare[0]
    if key and key not in arrays:
        raise InvalidArgument(f"{path} has no array {key!r}.{suggestion(key, arrays)} It holds {listed(arrays)}.")
    spare, missing = [name for name in spare if name != key], [name for name in ports if name not in arrays]
    if len(spare) == len(missing) == 1:
        arrays[missing.pop()] = arrays[spare[0]]
    if missing or not ports:
        raise InvalidArgument(f"{path} holds {listed(arrays)}, and lacks the model's input {listed(missing)}. Add it.")
    used = [*ports, key] if key else list(ports)
    lengths = {name: len(arrays[name]) if arrays[name].ndim else 0 for name in used}
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        raise InvalidArgument(f"The arrays of {path} must have one row per example, but have {lengths}.")
    return Data({name: _typed(arrays[name], port) for name, port in ports.items()}, arrays[key] if key else None)


def _typed(array: NDArray[Any], port: Port) -> NDArray[Any]:
    """The array in the input's type, since numpy's default types are wider than most models'.

    If that would change a whole number, it stays as it is, for the session to refuse.
    """
    if port.dtype is None or array.dtype.kind not in "biuf":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(port.dtype, copy=False)
    return converted if "float" in port.dtype.name or (converted == array).all() else array


def _batches(rows: NDArray[np.int64], size: int, min_rows: int) -> list[NDArray[np.int64]]:
    """The rows in batches of `size`. The last is left out if it has fewer than `min_rows`."""
    batches = (rows[start : start + size] for start in range(0, len(rows), size))
    return [batch for batch in batches if len(batch) >= min_rows]


def _figures(session: TrainingSession, data: Data, batches: list[NDArray[np.int64]]) -> str:
    """The loss over the batches as text, and for a classifier the accuracy."""
    if not batches:
        return ""
    losses, terms, hits = zip(*(session._assess(*data.rows(rows)) for rows in batches), strict=True)
    total = max(sum(terms), 1)
    text = f"loss {sum(loss * count for loss, count in zip(losses, terms, strict=True) if count) / total:.4f}"
    return text if None in hits else f"{text}, accuracy {sum(hits) / total:.1%}"


@contextmanager
def _stoppable() -> Iterator[threading.Event]:
    """An event that Ctrl-C or SIGTERM sets, so that the step can finish and the saved state is whole.

    A second signal does not wait.
    """
    stop = threading.Event()

    def ask(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if on_main_thread else []
    before = {number: signal.signal(number, ask) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
