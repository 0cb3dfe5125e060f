"""Changes that the options ask of a model, made once as it is loaded."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Mapping

import onnx

from splice.model.files import ModelArgument, ModelFiles
from splice.model.load import load
from splice.model.source import Source, all_graphs
from splice.operators.random import RANDOM
from splice.options import SessionOptions
from splice.ort.terms.entries import data_folder
from splice.system.defaults import defaults


def load_as_asked(model: ModelArgument, options: SessionOptions) -> Source:
    return as_asked(ModelFiles(model, data_folder(options._entries)), options, defaults.seed)


def as_asked(files: ModelFiles, options: SessionOptions, seed: int | None) -> Source:
    """Parse a model, and give it the weights and the sizes of the options, and the seed."""
    source = load(files, options._weights, options._files)
    if options._sizes or options._denoted_sizes:
        _fix_dimensions(source.skeleton, options._sizes, options._denoted_sizes)
    if seed is not None:
        _seed_random_nodes(source.skeleton, seed)
    return source


def _fix_dimensions(model: onnx.ModelProto, by_name: Mapping[str, int], by_denotation: Mapping[str, int]) -> None:
    graph = model.graph
    for info in (*graph.input, *graph.output, *graph.value_info):
        for dim in info.type.tensor_type.shape.dim:
            size = by_name.get(dim.dim_param, by_denotation.get(dim.denotation.upper()))
            if size is not None and not (dim.HasField("dim_value") and dim.dim_value >= 0):
                dim.dim_value = size


def _seed_random_nodes(model: onnx.ModelProto, seed: int) -> None:
    numbers = itertools.count()
    for node in (node for graph in all_graphs(model) for node in graph.node):
        unseeded = not node.domain and node.op_type in RANDOM and all(each.name != "seed" for each in node.attribute)
        if unseeded and (node.op_type != "Dropout" or len(node.input) > 2):
            own = zlib.crc32(f"{seed} {next(numbers)}".encode()) >> 8  # A float32 holds 24 bits.
            node.attribute.append(onnx.helper.make_attribute("seed", own if node.op_type == "Dropout" else float(own)))
