"""Changes that the options ask of a model, made once as it is loaded."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Mapping

import onnx

from splice.model.load import ModelArgument, Source, graphs_of, load
from splice.options import SessionOptions
from splice.ort.terms.entries import DATA_FOLDER
from splice.prepare.fold import RANDOM
from splice.system.defaults import defaults


def load_as_asked(model: ModelArgument, options: SessionOptions) -> Source:
    source = load(model, options._weights, options._entries.get(DATA_FOLDER, ""))
    _fix_dimensions(source.skeleton, options._sizes, options._denoted_sizes)
    if defaults.seed is not None:
        _seed_random_nodes(source.skeleton, defaults.seed)
    return source


def _fix_dimensions(model: onnx.ModelProto, by_name: Mapping[str, int], by_denotation: Mapping[str, int]) -> None:
    graph = model.graph
    for info in (*graph.input, *graph.output, *graph.value_info) if by_name or by_denotation else ():
        for dim in info.type.tensor_type.shape.dim:
            size = by_name.get(dim.dim_param, by_denotation.get(dim.denotation.upper()))
            if size is not None and not (dim.HasField("dim_value") and dim.dim_value >= 0):
                dim.dim_value = size


def _seed_random_nodes(model: onnx.ModelProto, seed: int) -> None:
    numbers = itertools.count()
    for node in (node for root in (model.graph, *model.functions) for graph in graphs_of(root) for node in graph.node):
        unseeded = not node.domain and node.op_type in RANDOM and all(each.name != "seed" for each in node.attribute)
        if unseeded and (node.op_type != "Dropout" or len(node.input) > 2):
            own = zlib.crc32(f"{seed} {next(numbers)}".encode()) >> 8  # A float32 holds 24 bits.
            node.attribute.append(onnx.helper.make_attribute("seed", own if node.op_type == "Dropout" else float(own)))
