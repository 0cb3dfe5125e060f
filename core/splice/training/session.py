"""The user's entry point to training."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splice.errors import InvalidArgument, NotFinite, SessionClosed, SpliceError
from splice.model.load import ModelArgument, Source
from splice.model.overrides import load_as_asked
from splice.model.save import save
from splice.options import SessionOptions, check_options
from splice.plugins.aliases import ProviderArgument, read_requests
from splice.report.explanation import Explanation
from splice.runtime.feeds import NodeArg, no_such_input, resized_port
from splice.runtime.mapped import private
from splice.runtime.steps import Plan
from splice.system.locks import Lock
from splice.system.memory import release_memory
from splice.system.wording import listed, shape_text, suggestion
from splice.training import checkpoint, reach
from splice.training.graph import TrainingGraph, wide
from splice.training.losses import LOSSES, as_tensors, hits, loss_inputs
from splice.training.normalise import normalised
from splice.training.quantise import with_int8_weights
from splice.training.settings import Settings, amount, whole
from splice.training.updater import OPTIMIZERS, Updater

Feeds = Mapping[str, Any]
LossFunction = Callable[[Any, Any], Tensor]
PathArgument = str | os.PathLike[str]


class TrainingSession:
    """A model that can be trained, run and exported. It starts in train mode. Calls from several threads take turns.

    `loss` is a built-in one's name, the name of a tensor of the graph, or a function of the output and the labels as
    torch tensors. `output` names what the loss reads, by default the first output. `trainable` lists patterns such as
    "classifier.*". `momentum` is SGD's. `sess_options` and `providers` are for the frozen part.
    """

    _graph: TrainingGraph | None
    _state: dict[str, Tensor]

    def __init__(
        self,
        path_or_bytes: ModelArgument,
        loss: str | LossFunction = "cross_entropy",
        optimizer: str = "adamw",
        learning_rate: float = 1e-3,
        trainable: Sequence[str] | None = None,
        device: str = "cpu",
        *,
        output: str | Sequence[str] | None = None,
        momentum: float = 0,
        weight_decay: float | None = None,
        seed: int = 0,
        sess_options: SessionOptions | None = None,
        providers: Sequence[ProviderArgument] | None = None,
    ) -> None:
        if not isinstance(optimizer, str) or optimizer not in OPTIMIZERS:
            raise InvalidArgument(f"optimizer must be one of {listed(OPTIMIZERS)}, but is {optimizer!r}.")
        if amount("momentum", momentum, 1) and optimizer != "sgd":
            raise InvalidArgument(f"momentum is for optimizer='sgd'. Leave it out for {optimizer!r}.")
        decay = amount("weight_decay", 0.01 * (optimizer == "adamw") if weight_decay is None else weight_decay)
        rate, patterns = amount("learning_rate", learning_rate), _names("trainable", trainable)
        check_options(options := SessionOptions() if sess_options is None else sess_options)
        source = normalised(load_as_asked(path_or_bytes, options))
        outputs, warnings = loss_inputs(source, loss, _names("output", output)), list[str]()
        trained = reach.choose(source, patterns, outputs, warnings.append)
        nodes = [node.name for node in reach.normalising_nodes(source, trained, outputs)]
        name, seed = loss if isinstance(loss, str) else None, whole("seed", seed)
        settings = Settings(name, outputs, optimizer, rate, float(momentum), decay, str(device), seed, trained, nodes)
        self._open(settings, source, {}, loss, options, providers)
        for warning in warnings:
            self._live().warn(warning)

    @classmethod
    def load(
        cls,
        path: PathArgument,
        *,
        loss: LossFunction | None = None,
        device: str | None = None,
        sess_options: SessionOptions | None = None,
        providers: Sequence[ProviderArgument] | None = None,
    ) -> Self:
        """Go on from a checkpoint. A checkpoint holds no code, so a callable loss must be given again."""
        check_options(options := SessionOptions() if sess_options is None else sess_options)
        saved = checkpoint.read(path := _path(path))
        settings = saved.settings
        if settings.loss is None and not callable(loss):
            raise InvalidArgument(f"{path} was trained with a callable loss. Pass it as load(path, loss=...).")
        if settings.loss is not None and loss is not None:
            raise InvalidArgument(f"{path} has its own loss, {settings.loss!r}. Leave out loss=.")
        settings.device = str(device or settings.device)
        session = cls.__new__(cls)
        try:
            values = {name: tensors["value"] for name, tensors in saved.state.items()}
            weights = {
                **saved.source.weights,
                **{name: each.astype(saved.types[name]) for name, each in values.items()},
            }
            session._open(settings, Source(saved.source.skeleton, weights), values, loss, options, providers)
            rest = {n: {k: torch.from_numpy(a) for k, a in t.items() if k != "value"} for n, t in saved.state.items()}
            session._updater.restore(rest, settings.gathered_steps, settings.gathered_terms)
        except SpliceError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise checkpoint.damaged(path, error) from error
        return session

    @property
    def is_train(self) -> bool:
        return self._settings.is_train

    @property
    def is_eval(self) -> bool:
        return not self._settings.is_train

    def train(self) -> None:
        """Turn on Dropout, and BatchNormalization's batch statistics."""
        self._set_mode(True)

    def eval(self) -> None:
        """Turn them off. In this mode nothing changes the weights, the statistics or the random state."""
        self._set_mode(False)

    def step(self, input_feed: Feeds, labels: Any = None) -> float:
        """Train on one batch, and return its loss from before the update. In eval mode, only return the loss."""
        with self._computing() as state:
            settings = self._settings
            loss, terms = self._loss(self._live().compute(self._plan, input_feed, state, False), input_feed, labels)
            if not math.isfinite(value := loss.item()):
                cause = (
                    "Check the feeds and labels, or lower the learning rate" if terms else "It had no labels to count"
                )
                raise NotFinite(f"The loss is {value}, so nothing was changed. {cause}.")
            if settings.is_train:
                if not loss.requires_grad:
                    raise InvalidArgument("The loss has no gradient. Compute it from the output, with torch alone.")
                gradients = self._updater.gradients(loss)
                if bad := [name for name in self._statistics if not state[name].isfinite().all()]:
                    raise NotFinite(f"The statistic {bad[0]!r} is not finite, so nothing was changed. Check the feeds.")
                rate = (
                    settings.learning_rate if settings.virtual_learning_rate is None else settings.virtual_learning_rate
                )
                self._updater.add(gradients, terms, settings.virtual_batch, rate)
                self._state = state
                settings.steps, settings.draws = settings.steps + 1, settings.draws + 1
            return value

    def run(self, output_names: Sequence[str] | None, input_feed: Feeds) -> list[Any]:
        """As `InferenceSession.run`, with the current weights and in the current mode. It changes no weight."""
        with self._computing() as state, torch.no_grad():
            graph = self._live()
            graph.check_names(names := _names("output_names", output_names or None) or list(graph.outputs))
            results = graph.compute(graph.plan(names), input_feed, state, True)
            self._settings.draws += self._settings.is_train
            return results

    def set_learning_rate(self, learning_rate: float) -> None:
        with self._lock:
            self._settings.learning_rate = amount("learning_rate", learning_rate)
            self._settings.virtual_learning_rate = None

    def setup_virtual_batch(self, n: int, learning_rate: float | None = None, momentum: float | None = None) -> None:
        """Update once in `n` steps, as for one batch of all their rows. `n` of 1 or less turns it off.

        `learning_rate` and `momentum`, which is BatchNormalization's as ONNX counts it, hold until the next call.
        """
        every = max(whole("n", n), 1)
        rate = None if learning_rate is None else amount("learning_rate", learning_rate)
        share = None if momentum is None else amount("momentum", momentum, 1)
        with self._lock:
            self._live()
            settings = self._settings
            settings.virtual_batch, settings.virtual_learning_rate, settings.virtual_momentum = every, rate, share
            self._updater.drop()

    def get_weights(self) -> dict[str, NDArray[Any]]:
        """Copies of all that training changes: the trainable weights, and BatchNormalization's running statistics."""
        with self._lock:
            self._live()
            return {name: _array(tensor).astype(self._types[name]) for name, tensor in self._state.items()}

    def update_weights(self, weights: Mapping[str, Any]) -> None:
        """Set some or all of `get_weights`. If any is wrong, none is set. The optimiser keeps its state."""
        if not isinstance(weights, Mapping):
            raise InvalidArgument(f"update_weights takes a dict from name to array, but got {type(weights).__name__}.")
        with self._lock, torch.no_grad():
            self._live()
            checked = {name: self._checked(name, given) for name, given in weights.items()}
            for name, array in checked.items():
                self._state[name].copy_(torch.from_numpy(array))

    def export(self, path: PathArgument, model_type: str = "inference", quantization: str | None = None) -> None:
        """Write standard ONNX, or with model_type="train" a checkpoint. quantization="weight" stores int8 weights."""
        if model_type not in ("inference", "train"):
            raise InvalidArgument(f"model_type must be 'inference' or 'train', but is {model_type!r}.")
        if quantization not in (None, "weight") or (quantization and model_type == "train"):
            raise InvalidArgument(f"quantization must be None, or 'weight' for inference, but is {quantization!r}.")
        with self._lock:
            self._live()
            if model_type == "train":
                checkpoint.write(self._checkpoint(), _path(path))
                return
            source = Source(self._frozen.skeleton, {**self.get_weights(), **self._frozen.weights})
            save(with_int8_weights(source) if quantization else source, _path(path))

    def get_inputs(self) -> list[NodeArg]:
        return [port.node_arg() for port in self._live().inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        return [port.node_arg() for port in self._live().outputs.values()]

    def resize(self, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
        """Take other input shapes, such as another batch size than the model fixed. Exports keep the model's."""
        with self._lock:
            graph = self._live()
            for name in shapes.keys() - graph.inputs.keys():
                raise no_such_input(name, graph.inputs)
            before, ports = graph.inputs, {n: resized_port(graph.inputs[n], shape) for n, shape in shapes.items()}
            graph.resize(ports)
            try:
                self._plan = self._plan_for_loss()
            except BaseException:
                graph.resize(before)
                raise
            self._settings.shapes |= {name: list(port.shape or ()) for name, port in ports.items()}

    def explain(self) -> Explanation:
        """Where the nodes of a step run. Those that need a gradient are on the provider "autograd"."""
        return self._live().explain(self._plan)

    def close(self) -> None:
        with self._lock:
            if self._graph:
                self._graph.close()
                self._graph = None
                del self._plan, self._frozen, self._state, self._updater
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(
        self,
        settings: Settings,
        source: Source,
        values: Mapping[str, NDArray[Any]],
        loss: str | LossFunction | None,
        options: SessionOptions,
        providers: Sequence[ProviderArgument] | None,
    ) -> None:
        """`values` are more exact than the source's weights, if those have 16 bits."""
        self._settings, self._lock = settings, Lock()
        self._function = loss if callable(loss) else None
        nodes = [node for node in source.skeleton.graph.node if node.name in settings.normalising]
        self._statistics = [name for node in nodes for name in node.input[3:]]
        self._types = {name: source.weights[name].dtype for name in (*settings.trained, *self._statistics)}
        self._frozen = Source(source.skeleton, {n: a for n, a in source.weights.items() if n not in self._types})
        requests = read_requests(providers) or options._providers
        graph = TrainingGraph(source, self._types.keys(), settings.normalising, settings.device, options, requests)
        self._graph = graph
        graph.resize({name: resized_port(graph.inputs[name], shape) for name, shape in settings.shapes.items()})
        undone = LOSSES[settings.loss][1] if settings.loss in LOSSES else None
        self._targets = [graph.target(name, undone) for name in settings.outputs]
        self._plan = self._plan_for_loss()
        with torch.inference_mode(False):
            self._state = {
                name: torch.tensor(
                    values[name] if values else wide(private(source.weights[name])), device=graph.torch_device
                )
                for name in self._types
            }
        weights = {name: self._state[name].requires_grad_() for name in settings.trained}
        self._updater = Updater(weights, settings.optimizer, settings.momentum, settings.weight_decay)

    def _plan_for_loss(self) -> Plan:
        return self._live().plan([target.name for target in self._targets], self._settings.trained)

    def _live(self) -> TrainingGraph:
        if self._graph is None:
            raise SessionClosed("The session is closed. Create a new TrainingSession.")
        return self._graph

    def _set_mode(self, is_train: bool) -> None:
        with self._lock:
            self._live()
            if is_train != self._settings.is_train:
                self._settings.is_train = is_train
                self._updater.drop()

    def _assess(self, feeds: Feeds, labels: Any) -> tuple[float, int, int | None]:
        """As in eval mode, without dropping a virtual batch: the loss, its terms, and a classifier's hits."""
        with self._computing(False) as state:
            outputs = self._live().compute(self._plan, feeds, state, False)
            loss, terms = self._loss(outputs, feeds, labels)
            labels = as_tensors(labels, self._live().torch_device)
            return loss.item(), terms, hits(self._settings.loss, outputs[0], labels, self._targets[0].class_axis)

    @contextmanager
    def _computing(self, may_train: bool = True) -> Iterator[dict[str, Tensor]]:
        """Gives the state with copies of the statistics, which a pass changes in place and only a good step keeps."""
        with self._lock, torch.inference_mode(False), torch.set_grad_enabled(training := may_train and self.is_train):
            graph, settings = self._live(), self._settings
            seed = int(np.random.SeedSequence([settings.seed % 2**64, settings.draws]).generate_state(1)[0])
            with graph.provider.computing(graph.threads, training, seed, settings.virtual_momentum):
                yield self._state | {name: self._state[name].clone() for name in self._statistics}

    def _loss(self, outputs: Sequence[Tensor], feeds: Feeds, labels: Any) -> tuple[Tensor, int]:
        name, labels = self._settings.loss, as_tensors(labels, self._live().torch_device)
        if name in LOSSES:
            if not isinstance(labels, Tensor):
                raise InvalidArgument(f"The loss {name!r} needs an array of labels. Call step(feeds, labels).")
            return LOSSES[name][0](outputs[0], labels, self._targets[0].class_axis)
        rows = max(next((len(feed) for feed in feeds.values() if getattr(feed, "ndim", isinstance(feed, list))), 1), 1)
        if self._function is None:
            if labels is not None:
                raise InvalidArgument(f"The graph computes the loss {name!r} from its inputs. Feed the labels as one.")
            return outputs[0].mean(), rows
        if isinstance(labels, Tensor) and labels.is_floating_point() and outputs[0].is_floating_point():
            labels = labels.to(outputs[0].dtype)
        loss = self._function(outputs[0] if len(outputs) == 1 else tuple(outputs), labels)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InvalidArgument(f"The loss must return a torch tensor of one number, but returned {loss!r:.60}.")
        return loss.reshape(()), rows

    def _checked(self, name: str, given: Any) -> NDArray[Any]:
        if name not in self._state:
            reason = "is frozen, or is not a weight" if name in self._frozen.weights else "is not in the model"
            raise InvalidArgument(f"{name!r} {reason}.{suggestion(name, self._state)} No weight was changed.")
        array = _array(given) if isinstance(given, Tensor) else given
        dtype, shape = self._types[name], tuple(self._state[name].shape)
        if not isinstance(array, np.ndarray | np.generic) or (array.dtype.newbyteorder("="), array.shape) != (
            dtype,
            shape,
        ):
            got = f"{array.dtype}{shape_text(array.shape)}" if isinstance(array, np.ndarray) else type(array).__name__
            raise InvalidArgument(f"{name!r} must be {dtype}{shape_text(shape)}, but got {got}. No weight was changed.")
        if not np.isfinite(array := wide(np.array(array, dtype, order="C"))).all():
            raise InvalidArgument(f"{name!r} holds an infinity or NaN. No weight was changed.")
        return array

    def _checkpoint(self) -> checkpoint.Checkpoint:
        settings, kept = self._settings, self._updater.state()
        settings.gathered_steps, settings.gathered_terms = self._updater.steps, self._updater.terms
        state = {
            name: {
                key: _array(each) for key, each in {"value": tensor, **kept.get(name, {})}.items() if each is not None
            }
            for name, tensor in self._state.items()
        }
        return checkpoint.Checkpoint(settings, self._frozen, state, {n: each.name for n, each in self._types.items()})


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().cpu().numpy()


def _path(path: PathArgument) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgument(f"A path is needed, but got {type(path).__name__}.")
    return Path(path)


def _names(argument: str, given: Any) -> list[str] | None:
    if given is None or isinstance(given, str):
        return None if given is None else [given]
    if not isinstance(given, list | tuple | set) or not given or not all(isinstance(each, str) for each in given):
        raise InvalidArgument(f"{argument} must be a list of one or more names, or None, but is {given!r:.80}.")
    return list(given)
