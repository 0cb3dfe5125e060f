"""The provider as `splice.training` uses it: tensors keep their gradients, and some nodes have a train mode."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from onnx_ir import Node
from torch import Tensor
from torch.nn import functional

import splice
from splice.errors import Unsupported, UnsupportedOperator
from splice_torch import claims
from splice_torch.calls import Call, calls_of
from splice_torch.compiler import compile_for_training
from splice_torch.memory import CPU, fetch, from_array, send, to_array, typed_exhaustion
from splice_torch.ops.random import lent_generator
from splice_torch.settings import CPU_PRECISION, CUDA_PRECISION, limited_threads, without_autocast
from splice_torch.table import Kind, Traits
from splice_torch.weights import Weights


class TrainingProvider:
    """What `TorchProvider.for_training` gives.

    Its device stands for "watched by autograd", even on the CPU: a tensor that leaves it loses its gradient.
    """

    def __init__(self, device: torch.device, watched: Collection[str], normalising: Collection[str]) -> None:
        self.torch_device, self._watched, self._normalising = device, watched, normalising
        self._weights: Weights = weakref.WeakValueDictionary()
        self.device = splice.Device(f"{device} with gradients", self._upload_array, _download)
        self._generator = torch.Generator(device)
        self._training = False
        self._momentum: float | None = None

    @contextmanager
    def computing(self, threads: int, training: bool, seed: int, momentum: float | None) -> Iterator[None]:
        """The settings for one forward pass, and for the backward pass and the update if there are any."""
        self._training, self._momentum = training, momentum
        token = lent_generator.set(self._generator.manual_seed(seed))
        try:
            with (
                limited_threads(threads),
                (CUDA_PRECISION if self.torch_device.type == "cuda" else CPU_PRECISION).at("ieee"),
                without_autocast(self.torch_device.type),
                typed_exhaustion(self.torch_device),
            ):
                yield
        finally:
            lent_generator.reset(token)

    def claim(self, free: Sequence[Node], ctx: splice.Context) -> Iterable[splice.Claim | splice.Decline]:
        mine = {node: None for node in free if node.name in self._watched or self.torch_device != CPU}
        yield from (splice.Decline(node, "it needs no gradient") for node in free if node not in mine)
        for answer in claims.claim(list(mine), ctx, None):
            if isinstance(answer, splice.Claim) and answer.nodes[0].name in self._watched:
                answer = replace(answer, worthwhile=True)
            yield answer

    def compile(self, partition: splice.Partition, ctx: splice.Context) -> splice.Kernel:
        try:
            calls = [self._with_train_mode(call, ctx) for call in calls_of(partition, ctx, self.torch_device)]
            compiled = compile_for_training(partition, calls, ctx, self.torch_device, self._weights)
        except Unsupported as refusal:
            raise _no_gradient(refusal) from None
        program, fed = compiled.program, compiled.fed
        host_inputs, host_outputs = compiled.host_inputs, compiled.host_outputs

        def kernel(inputs: Sequence[Any]) -> list[Any]:
            try:
                results = program(
                    [from_array(inputs[i]) if h else inputs[i] for i, h in zip(fed, host_inputs, strict=True)]
                )
            except Unsupported as refusal:
                raise _no_gradient(refusal) from None
            return [_download(y) if hosted else y for y, hosted in zip(results, host_outputs, strict=True)]

        return kernel

    def _upload_array(self, array: Any) -> Tensor:
        return send(from_array(array), self.torch_device)

    def _with_train_mode(self, call: Call, ctx: splice.Context) -> Call:
        if call.node.name in self._normalising:
            settings = {name: ctx.attributes(call.node)[name] for name in ("epsilon", "momentum")}
            return replace(call, function=partial(self._normalise, **settings), traits=Traits(Kind.HEAVY))
        if (call.node.domain, call.node.op_type) == ("", "Dropout"):
            function = partial(self._drop, call.function)
            return replace(call, function=function, traits=Traits(Kind.UNIQUE, literals=[1]), inputs=call.inputs[:2])
        return call

    def _normalise(self, x: Tensor, *parameters: Tensor, epsilon: float, momentum: float) -> Tensor:
        """BatchNormalization as torch's module does it: the running statistics change in place, and are unbiased."""
        scale, bias, mean, variance = (each.to(x.dtype) for each in parameters)
        new_share = 1 - (momentum if self._momentum is None else self._momentum)
        return functional.batch_norm(x, mean, variance, scale, bias, self._training, new_share, epsilon)

    def _drop(
        self, at_inference: Callable[..., Any], x: Tensor, ratio: float | Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        y, mask = at_inference(x)
        if not self._training:
            return y, mask
        share = 0.5 if ratio is None else float(ratio)
        if share == 0:
            return y, mask
        if not 0 <= share < 1:
            raise ValueError(f"its ratio must be from 0 to under 1, but is {share}")
        kept = torch.empty_like(x).bernoulli_(1 - share, generator=self._generator)
        return x * (kept / (1 - share)), kept.to(mask.dtype)


def _download(tensor: Tensor) -> Any:
    return to_array(fetch(tensor.detach()))


def _no_gradient(refusal: Unsupported) -> UnsupportedOperator:
    """The error for a node that torch refuses. Another provider would run it, and silently cut the gradient."""
    return UnsupportedOperator(f"Training needs torch here, and it cannot run {refusal}. Train only later weights.")
