"""Turn a loaded model into the graph that providers see: sorted, checked, typed, folded and without dead nodes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from splice.model.source import Source, functions_of
from splice.prepare.captures import check_captures
from splice.prepare.context import Settings
from splice.prepare.deserialize import draft_of
from splice.prepare.draft import Draft, Prepared
from splice.prepare.functions import inline, namesakes, without_calls
from splice.prepare.order import subgraph
from splice.prepare.prune import prune
from splice.prepare.sort import sort_nodes
from splice.prepare.unclaimed import unclaimed_functions
from splice.prepare.walk import check_infer_and_fold
from splice.runtime.mapped import check_files
from splice.runtime.members import Member
from splice.runtime.ports import Dims

PASSES: list[Callable[[Draft], None]] = [sort_nodes, check_infer_and_fold, check_captures, prune]


@dataclass(frozen=True)
class Preparer:
    """Prepares graphs for one session."""

    settings: Settings
    members: Sequence[Member]
    """The providers that are asked whether they take a node whole. If none does, its function replaces it."""
    folder: Member | None
    """The provider that folds constants."""
    _graphs: weakref.WeakSet[ir.Graph] = field(default_factory=weakref.WeakSet, init=False, compare=False)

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
    ) -> Prepared:
        """Run the passes, and again whenever functions had to be inlined.

        `shapes` names the values that will be fed. Initializers that are not fed are constants.
        """
        check_files(source.weights.values())
        while True:
            source = without_calls(source, namesakes(functions_of(source.skeleton)))  # They mean the model's own.
            draft = draft_of(
                source,
                shapes,
                outputs,
                self.settings,
                members=self.members,
                folder=self.folder,
                resized=resized,
                is_body=is_body,
            )
            self._graphs.add(draft.graph)
            for run_pass in PASSES:
                run_pass(draft)
            graph = subgraph(draft.nodes, draft.outputs)
            prepared = Prepared(source, graph, draft.ctx, draft.warnings, frozenset(draft.conflicts))
            functions = unclaimed_functions(prepared, self.members)
            if not functions:
                return prepared
            source = inline(source, functions)
