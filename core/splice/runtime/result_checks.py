"""Hold a kernel's results to the types and shapes that the model gives them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from splice.errors import PluginError, Unsupported
from splice.runtime.plan import PlannedPartition
from splice.runtime.ports import Dims
from splice.system.wording import shape_text

CHECKED_RUNS = 8  # Of each kernel. A mistake in a shape shows early, and a decoder's many results make checks costly.

Shape = tuple[int, ...]


class WrongResultType(PluginError):
    """A kernel gave a value of another type than the model has."""


class WrongResultShape(PluginError):
    """A kernel gave a tensor of another shape than the model has."""


def check_type(partition: PlannedPartition, position: int, output: Any) -> None:
    """Raise unless the output at that position, as the host sees it, has the type that the model gives it."""
    wanted, is_array = partition.output_types[position], isinstance(output, np.ndarray | np.generic)
    if wanted is None or (is_array and (output.dtype == wanted or {output.dtype.kind, wanted.kind} <= set("OSU"))):
        return
    got = f"an array of {output.dtype}" if is_array else "None" if output is None else f"a {type(output).__name__}"
    tensor = f"a tensor of {'strings' if wanted.kind == 'O' else wanted}"
    raise WrongResultType(_complaint(partition, position, got, tensor, "type"))


class ShapeCheck:
    """Checks the shapes of one kernel's tensors.

    Inference can be wrong too, so `reference` is asked before a provider is blamed. It gives the partition's outputs
    for the kernel's inputs, or None if it cannot run the nodes. And a device may pad or transpose its tensors, so a
    `shape` that seems wrong is held against that of the copy which `download` makes of the named tensor.
    """

    def __init__(
        self,
        partition: PlannedPartition,
        reference: Callable[[list[Any]], Sequence[Any] | None],
        download: Callable[[str, Any], Any],
    ) -> None:
        self._partition, self._reference, self._download = partition, reference, download
        self.runs_left = CHECKED_RUNS if partition.shapes else 0
        self._opaque: set[int] = set()
        """The outputs whose shapes show only once they are downloaded."""
        self._laid_out: set[str] = set()
        """The tensors whose `shape` has turned out to be that of the device's own layout."""

    def check_fixed_inputs(self, inputs: Sequence[Any]) -> None:
        """Raise Unsupported if an input lacks the shape that the kernel was compiled for. Inference can be wrong."""
        for name, tensor in zip(self._partition.inputs, inputs, strict=True):
            compiled = self._partition.shapes.get(name)
            if compiled is None or self._stated_shape(name, tensor) in (None, compiled):
                continue
            if (shape := self._true_shape(name, tensor)) != compiled:
                raise Unsupported(
                    f"it was compiled for {name!r} as {shape_text(compiled)}, and got {shape_text(shape)}"
                )

    def check_run(self, inputs: list[Any], outputs: Sequence[Any]) -> None:
        partition, sizes = self._partition, self._named_sizes(inputs, self._stated_shape)
        for position, (name, output) in enumerate(zip(partition.outputs, outputs, strict=True)):
            if name not in partition.shapes:
                continue
            shape = self._stated_shape(name, output)
            if shape is None:
                self._opaque.add(position)
            elif not _fits(shape, _resolved(partition.shapes[name], sizes)):
                shape, sizes = self._true_shape(name, output), self._named_sizes(inputs, self._true_shape)
                if _fits(shape, wanted := _resolved(partition.shapes[name], sizes)):
                    continue
                right = self._reference(inputs)
                if right is not None and np.shape(right[position]) == shape:
                    self.runs_left = 0
                    self._opaque.clear()
                    return
                raise self._error(position, shape, wanted if right is None else np.shape(right[position]))
        self.runs_left -= 1

    def check_download(self, position: int, array: Any) -> None:
        if position in self._opaque:
            wanted = _resolved(self._partition.shapes[self._partition.outputs[position]], {})
            if not _fits(np.shape(array), wanted):
                raise self._error(position, np.shape(array), wanted)

    def _stated_shape(self, name: str, tensor: Any) -> Shape | None:
        return None if name in self._laid_out else _shape_of(tensor)

    def _true_shape(self, name: str, tensor: Any) -> Shape:
        shape = np.shape(self._download(name, tensor))
        if shape != _shape_of(tensor):
            self._laid_out.add(name)
        return shape

    def _named_sizes(
        self, inputs: Sequence[Any], shape_of: Callable[[str, Any], Shape | None]
    ) -> dict[str, int | None]:
        """The size that each named dimension has in this run. None if the inputs disagree, as they may."""
        sizes: dict[str, int | None] = {}
        for name, tensor in zip(self._partition.inputs, inputs, strict=True):
            if name not in self._partition.shapes:
                continue
            for dim, size in zip(self._partition.shapes[name], shape_of(name, tensor) or (), strict=False):
                if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
                    sizes[dim] = None
        return sizes

    def _error(self, position: int, got: Shape, wanted: Dims) -> WrongResultShape:
        words = f"the shape {shape_text(got)}", shape_text(wanted), "shape"
        return WrongResultShape(_complaint(self._partition, position, *words))


def _shape_of(tensor: Any) -> Shape | None:
    shape = getattr(tensor, "shape", None)
    return tuple(shape) if isinstance(shape, tuple | list) else None


def _resolved(dims: Dims, sizes: Mapping[str, int | None]) -> Dims:
    return tuple(sizes.get(dim) if isinstance(dim, str) else dim for dim in dims)


def _fits(shape: Shape, wanted: Dims) -> bool:
    return len(shape) == len(wanted) and all(dim in (None, size) for size, dim in zip(shape, wanted, strict=True))


def _complaint(partition: PlannedPartition, position: int, got: str, wanted: str, aspect: str) -> str:
    name = partition.outputs[position]
    node = next(node for node in partition.nodes if name in node.writes)
    return (
        f"Provider {partition.provider!r} gave {got} for {name!r}, a result of node {node.name!r} ({node.op_type}), "
        f"where the model has {wanted}. Its kernel must return that {aspect}; until it does, run without this provider."
    )
