"""Each pass, on its own."""

import numpy as np
import pytest

from splice import errors
from splice.model.files import ModelFiles
from splice.model.load import load
from splice.plugins.registry import Registry
from splice.plugins.start import start
from splice.prepare.captures import check_captures
from splice.prepare.deserialize import draft_of
from splice.prepare.measure import measure_earliest
from splice.prepare.prune import prune
from splice.prepare.sort import sort_nodes
from splice.prepare.walk import check_infer_and_fold
from splice.runtime.settings import Settings
from support.models import model


def draft(text, level=99, **weights):
    folder = start(Registry().find("numpy"), {})
    return draft_of(
        load(ModelFiles(model(text, **weights))), {"x": ("n",)}, ["y"], Settings(1, False, level, True), folder=folder
    )


def operators(made):
    return [node.op_type for node in made.nodes]


def test_sorting_drops_dead_nodes_and_says_if_it_had_to_reorder():
    made = draft("(float[n] x) => (y) { y = Neg(a) dead = Abs(x) a = Relu(x) }")
    sort_nodes(made)
    assert operators(made) == ["Relu", "Neg"]
    assert made.warnings == ["The nodes are not in topological order; they were sorted."]


def test_sorting_names_a_node_of_a_cycle():
    with pytest.raises(errors.InvalidModel, match="cycle through node 'Neg_0'"):
        sort_nodes(draft("(float[n] x) => (y) { y = Neg(a) a = Add(x, y) }"))


@pytest.mark.parametrize(("level", "folded"), [(0, False), (1, True)])
def test_the_walk_infers_at_every_level_and_folds_from_the_first(level, folded):
    made = draft("(float[n] x) => (y) { a = Neg(w) y = Add(x, a) }", level, w=np.float32([2]))
    check_infer_and_fold(made)
    assert (made.values["y"].dtype.name, str(made.values["y"].shape)) == ("FLOAT", "[n]")
    np.testing.assert_equal(made.ctx.constant(made.values["a"]), [-2] if folded else None)


def test_a_size_on_which_the_model_and_inference_disagree_is_left_open():
    made = draft("(float[n] x) => (float[2, 5] y) { y = Neg(w) }", 0, w=np.zeros((2, 3), np.float32))
    check_infer_and_fold(made)
    assert str(made.values["y"].shape) == "[2,None]"
    assert made.warnings == ["'y' is declared as [2, 5], but inference finds [2, 3]."]


def test_a_shape_is_read_from_before_the_nodes_that_keep_it():
    made = draft("(float[n] x) => (y) { a = Concat<axis = 0>(x, x) b = Relu(a) c = Exp(b) y = Shape(c) }")
    measure_earliest(made.nodes[-1])
    assert made.nodes[-1].inputs[0].name == "a"


def test_a_body_that_reads_an_undefined_name_is_refused():
    branches = "then_branch = t () => (p) { p = Neg(x) }, else_branch = e () => (q) { q = Neg(ghost) }"
    with pytest.raises(errors.InvalidModel, match="uses 'ghost'"):
        check_captures(draft(f"(float[n] x) => (y) {{ y = If<{branches}>(c) }}", c=True))


def test_pruning_unlinks_a_folded_node_and_frees_its_input():
    made = draft("(float[n] x) => (y) { a = Neg(w) y = Add(x, a) }", w=np.float32([2]))
    made.make_constant(made.values["a"], np.float32([-2]))
    prune(made)
    assert operators(made) == ["Add"]
    assert [value.name for value in made.ctx.constants] == ["a"]
    assert not made.values["w"].uses()
