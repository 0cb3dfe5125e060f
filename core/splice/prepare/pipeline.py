"""Turn a loaded model into the graph that providers see: sorted, checked, typed, folded and without dead nodes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import onnx_ir as ir

from splice.contract import Branch, Subgraph
from splice.model.ports import declared_port
from splice.model.source import Source, functions_of
from splice.prepare.bodies import body_source
from splice.prepare.captures import check_captures
from splice.prepare.dequantize import claimed_dequantize, has_dequantize, keep_dequantize
from splice.prepare.deserialize import draft_of
from splice.prepare.doubts import doubts_of
from splice.prepare.draft import Draft, Prepared, PreparedBody
from splice.prepare.functions import inline, namesakes, without_calls
from splice.prepare.narrow import narrow_early
from splice.prepare.order import subgraph
from splice.prepare.prune import prune
from splice.prepare.sort import sort_nodes
from splice.prepare.unclaimed import unclaimed_functions
from splice.prepare.walk import check_infer_and_fold
from splice.runtime.mapped import check_files
from splice.runtime.members import Member
from splice.runtime.plan import Withheld
from splice.runtime.ports import Dims
from splice.runtime.settings import Settings

PASSES: list[Callable[[Draft], None]] = [
    sort_nodes,
    keep_dequantize,
    check_infer_and_fold,
    check_captures,
    prune,
    narrow_early,
]


@dataclass(frozen=True)
class Preparer:
    """Prepares graphs for one session."""

    settings: Settings
    members: Sequence[Member]
    """The providers that are asked whether they take a node whole. If none does, its function replaces it."""
    folder: Member | None
    """The provider that folds constants."""
    _graphs: weakref.WeakSet[ir.Graph] = field(default_factory=weakref.WeakSet, compare=False)

    def drop_weights(self) -> None:
        """Take the constants out of all graphs so far. A graph is cyclic, so it lives on until a full collection."""
        for graph in list(self._graphs):
            for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
                value.const_value = None

    def prepare(
        self,
        source: Source,
        shapes: Mapping[str, Dims | None],
        outputs: Sequence[str],
        *,
        resized: bool = False,
        is_body: bool = False,
        withheld: Sequence[Withheld] = (),
    ) -> Prepared:
        """Run the passes, and again whenever functions had to be inlined.

        `shapes` names the values that will be fed. Initializers that are not fed are constants.
        """
        check_files(source.weights.values())
        wants_preview = any(member.preview for member in self.members)
        while True:
            source = without_calls(source, namesakes(functions_of(source.skeleton)))  # They mean the model's own.
            begin = partial(
                draft_of,
                source,
                shapes,
                outputs,
                self.settings,
                members=self.members,
                folder=self.folder,
                resized=resized,
                is_body=is_body,
                withheld=withheld,
            )
            draft, graph = self._passed(begin(), None if wants_preview and has_dequantize(source) else frozenset())
            if draft.kept and (claimed := claimed_dequantize(draft)) is not None:
                draft, graph = self._passed(begin(), claimed)
            prepared = self._with_branches(
                Prepared(source, graph, draft.ctx, draft.warnings, frozenset(draft.conflicts))
            )
            functions = unclaimed_functions(prepared, self.members)
            if not functions:
                return prepared
            source = inline(source, functions)

    def prepare_body(self, source: Source, withheld: Sequence[Withheld]) -> Prepared:
        """Prepare a model that `body_source` has made."""
        outputs = [info.name for info in source.skeleton.graph.output]
        return self.prepare(source, _fed_shapes(source), outputs, is_body=True, withheld=withheld)

    def body(self, outer: Prepared, node: ir.Node, attribute: str) -> PreparedBody:
        """A graph attribute of one of `outer`'s nodes. It is prepared once, for all who ask."""
        if (node, attribute) not in outer.bodies:
            source, captures = body_source(outer.source, node, attribute, outer.context)
            prepared = self.prepare_body(source, [each for each in outer.context.withheld if each.nodes is None])
            outer.bodies[node, attribute] = PreparedBody(prepared, list(_fed_shapes(source)), captures)
        return outer.bodies[node, attribute]

    def _passed(self, draft: Draft, keep: frozenset[str] | None) -> tuple[Draft, Subgraph]:
        draft.keep = keep
        self._graphs.add(draft.graph)
        for run_pass in PASSES:
            run_pass(draft)
        graph = subgraph(draft.nodes, draft.outputs)
        draft.ctx.doubts.update(doubts_of(graph))
        return draft, graph

    def _with_branches(self, prepared: Prepared) -> Prepared:
        """The same, with a context that answers `branch`."""

        def branch(node: ir.Node, attribute: str) -> Branch:
            body = self.body(prepared, node, attribute)
            graph, outside = body.prepared.graph, {value.name: value for value in body.captures}
            captures = {value: outside[value.name] for value in graph.inputs if value.name in outside}
            return Branch(graph, body.prepared.context, captures)

        return replace(prepared, context=replace(prepared.context, prepare_body=branch))


def _fed_shapes(body: Source) -> dict[str, Dims | None]:
    return {info.name: declared_port(info).shape for info in body.skeleton.graph.input if info.name not in body.weights}
