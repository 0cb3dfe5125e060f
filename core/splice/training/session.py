"""The user's entry point to training."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splice.errors import InvalidArgument, NotFinite, SessionClosed, SpliceError
from splice.model.files import ModelArgument
from splice.model.overrides import load_as_asked
from splice.model.save import save
from splice.model.source import Source
from splice.options import ProviderArgument, SessionOptions, read_requests
from splice.report.explanation import Explanation
from splice.runtime.ports import NodeArg, resized_ports
from splice.runtime.runner import Runner
from splice.system.locks import ForkSafeLock
from splice.system.memory import release_memory
from splice.system.wording import listed
from splice.training import checkpoint, reach
from splice.training.arguments import PathArgument, as_names, as_options, as_path
from splice.training.graph import TrainingGraph
from splice.training.losses import loss_inputs
from splice.training.normalise import normalised
from splice.training.objective import LossFunction, Objective
from splice.training.quantise import with_int8_weights
from splice.training.settings import Settings, amount, whole
from splice.training.updater import OPTIMIZERS, Updater
from splice.training.weights import Weights, apart_from_files, as_array, statistics_of

Feeds = Mapping[str, Any]
_ADAMW_DECAY = 0.01  # torch's default.


class TrainingSession:
    """A model that can be trained, run and exported. It starts in train mode. Calls from several threads take turns.

    `loss` is a built-in one's name, the name of a tensor of the graph, or a function of the output and the labels as
    torch tensors. `output` names what the loss reads, by default the first output. `trainable` lists patterns such as
    "classifier.*". `momentum` is SGD's. `sess_options` and `providers` are for the frozen part.
    """

    _graph: TrainingGraph | None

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
        if weight_decay is None:
            weight_decay = _ADAMW_DECAY if optimizer == "adamw" else 0
        decay, rate = amount("weight_decay", weight_decay), amount("learning_rate", learning_rate)
        patterns, options = as_names("trainable", trainable), as_options(sess_options)
        source = normalised(apart_from_files(load_as_asked(path_or_bytes, options)))
        outputs = loss_inputs(source, loss, as_names("output", output))
        warnings: list[str] = []
        trained = reach.choose(source, patterns, outputs, warnings.append)
        settings = Settings(
            loss=loss if isinstance(loss, str) else None,
            outputs=outputs,
            optimizer=optimizer,
            learning_rate=rate,
            momentum=float(momentum),
            weight_decay=decay,
            device=str(device),
            seed=whole("seed", seed),
            trained=trained,
            normalising=[node.name for node in reach.normalising_nodes(source, trained, outputs)],
        )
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
        options, path = as_options(sess_options), as_path(path)
        saved = checkpoint.read(path)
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
        """Whether it is in train mode."""
        return self._settings.is_train

    @property
    def is_eval(self) -> bool:
        """Whether it is in eval mode."""
        return not self._settings.is_train

    def train(self) -> None:
        """Turn on Dropout, and BatchNormalization's batch statistics."""
        self._set_mode(True)

    def eval(self) -> None:
        """Leave train mode. Nothing then changes the weights, the statistics or the random state."""
        self._set_mode(False)

    def step(self, input_feed: Feeds, labels: Any = None) -> float:
        """Train on one batch, and return its loss from before the update. In eval mode, only return the loss."""
        with self._computing() as state:
            outputs = self._live().compute(self._plan, input_feed, state, False)
            loss, terms = self._objective.loss(outputs, input_feed, labels)
            value = loss.item()
            if not math.isfinite(value):
                cause = (
                    "Check the feeds and labels, or lower the learning rate" if terms else "It had no labels to count"
                )
                raise NotFinite(f"The loss is {value}, so nothing was changed. {cause}.")
            if self.is_train:
                self._learn(loss, terms, state)
            return value

    def run(self, output_names: Sequence[str] | None, input_feed: Feeds) -> list[Any]:
        """As `InferenceSession.run`, with the current weights and in the current mode. It changes no weight."""
        with self._computing() as state, torch.no_grad():
            graph = self._live()
            names = as_names("output_names", output_names or None) or list(graph.outputs)
            graph.check_names(names)
            results = graph.compute(graph.plan(names), input_feed, state, True)
            if self.is_train:
                self._settings.draws += 1
            return results

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the rate of the steps from now on, also in place of a virtual batch's."""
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
            return self._weights.arrays()

    def update_weights(self, weights: Mapping[str, Any]) -> None:
        """Set some or all of `get_weights`. If any is wrong, none is set. The optimiser keeps its state."""
        if not isinstance(weights, Mapping):
            raise InvalidArgument(f"update_weights takes a dict from name to array, but got {type(weights).__name__}.")
        with self._lock:
            self._live()
            self._weights.update(weights)

    def export(self, path: PathArgument, model_type: str = "inference", quantization: str | None = None) -> None:
        """Write standard ONNX, or with model_type="train" a checkpoint. quantization="weight" stores int8 weights."""
        if model_type not in ("inference", "train"):
            raise InvalidArgument(f"model_type must be 'inference' or 'train', but is {model_type!r}.")
        if quantization not in (None, "weight") or (quantization and model_type == "train"):
            raise InvalidArgument(f"quantization must be None, or 'weight' for inference, but is {quantization!r}.")
        with self._lock:
            self._live()
            if model_type == "train":
                checkpoint.write(self._checkpoint(), as_path(path))
                return
            frozen = self._weights.frozen
            source = Source(frozen.skeleton, {**self.get_weights(), **frozen.weights})
            save(with_int8_weights(source) if quantization else source, as_path(path))

    def get_inputs(self) -> list[NodeArg]:
        """The model's inputs. Weights are not among them."""
        return [port.node_arg() for port in self._live().inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        """The model's outputs, as it declares them."""
        return [port.node_arg() for port in self._live().outputs.values()]

    def resize(self, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
        """Take other input shapes, such as another batch size than the model fixed. Exports keep the model's."""
        with self._lock:
            graph = self._live()
            before, ports = graph.inputs, resized_ports(graph.inputs, shapes)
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
        """Stop the providers' threads, and give the memory back."""
        with self._lock:
            if self._graph:
                self._graph.close()
                self._graph = None
                del self._plan, self._weights, self._updater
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
        """Set the session up, new or from a checkpoint, whose exact weights are `values`."""
        self._settings, self._lock = settings, ForkSafeLock()
        changing = dict.fromkeys([*settings.trained, *statistics_of(source, settings)])
        requests = read_requests(providers) or options._providers
        graph = TrainingGraph(source, changing, settings.normalising, settings.device, options, requests)
        self._graph = graph
        graph.resize(resized_ports(graph.inputs, settings.shapes))
        device = graph.provider.torch_device
        self._objective = Objective(graph.source, settings, loss if callable(loss) else None, device)
        self._plan = self._plan_for_loss()
        self._weights = Weights(source, settings, values, device)
        self._updater = Updater(self._weights.trained, settings.optimizer, settings.momentum, settings.weight_decay)

    def _plan_for_loss(self) -> Runner:
        return self._live().plan(self._objective.reads, self._settings.trained)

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

    def _learn(self, loss: Tensor, terms: int, state: dict[str, Tensor]) -> None:
        """The backward pass and the update. If it raises, nothing has changed."""
        if not loss.requires_grad:
            raise InvalidArgument("The loss has no gradient. Compute it from the output, with torch alone.")
        gradients = self._updater.gradients(loss)
        self._weights.check_statistics(state)
        settings = self._settings
        rate = settings.learning_rate if settings.virtual_learning_rate is None else settings.virtual_learning_rate
        self._updater.add(gradients, terms, settings.virtual_batch, rate)
        self._weights.tensors = state
        settings.steps += 1
        settings.draws += 1

    def _assess(self, feeds: Feeds, labels: Any) -> tuple[float, int, int | None]:
        """The loss, its terms and a classifier's hits, as in eval mode but without dropping a virtual batch."""
        with self._computing(may_train=False) as state:
            outputs = self._live().compute(self._plan, feeds, state, False)
            loss, terms = self._objective.loss(outputs, feeds, labels)
            return loss.item(), terms, self._objective.hits(outputs, labels)

    @contextmanager
    def _computing(self, may_train: bool = True) -> Iterator[dict[str, Tensor]]:
        """Take the turn for one pass, and give the tensors that it is to use."""
        with self._lock:
            graph, settings = self._live(), self._settings
            training = may_train and self.is_train
            seed = int(np.random.SeedSequence([settings.seed % 2**64, settings.draws]).generate_state(1)[0])
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(training),
                graph.provider.computing(graph.threads, training, seed, settings.virtual_momentum),
            ):
                yield self._weights.for_pass()

    def _checkpoint(self) -> checkpoint.Checkpoint:
        settings, weights, moments = self._settings, self._weights, self._updater.state()
        settings.gathered_steps, settings.gathered_terms = self._updater.steps, self._updater.terms
        state = {}
        for name, tensor in weights.tensors.items():
            tensors = {"value": tensor, **moments.get(name, {})}
            state[name] = {key: as_array(each) for key, each in tensors.items() if each is not None}
        types = {name: dtype.name for name, dtype in weights.types.items()}
        return checkpoint.Checkpoint(settings, weights.frozen, state, types)
