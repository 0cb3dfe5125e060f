import itertools
from dataclasses import dataclass, field

import onnx_ir as ir
from hypothesis import given, settings
from hypothesis import strategies as st

import splice
from splice.prepare.order import subgraph
from splice_partitioner import splice_partition


@dataclass
class Claimant:
    name: str
    groups: list
    worthwhile: bool = True
    device: splice.Device = splice.HOST
    refused: list = field(default_factory=list)

    def claim(self, free):
        free = set(free)
        return [splice.Claim(group, worthwhile=self.worthwhile) for group in self.groups if free.issuperset(group)]

    def refuse(self, claim, reason):
        self.refused.append((list(claim.nodes), reason))


def make_graph(parents):
    """A graph in which node i reads the nodes parents[i]."""
    nodes = []
    for i, before in enumerate(parents):
        nodes.append(ir.Node("", "Op", [nodes[j].outputs[0] for j in before], name=str(i)))
    return subgraph(nodes, [node.outputs[0] for node in nodes])


def singles(nodes):
    return [[node] for node in nodes]


def indices(partitions):
    return [(each.provider, [int(node.name) for node in each.nodes]) for each in partitions]


@st.composite
def graphs(draw, max_nodes=14):
    count = draw(st.integers(1, max_nodes))
    return make_graph([draw(st.sets(st.integers(0, i - 1), max_size=3)) if i else [] for i in range(count)])


def runs_in_order(graph, order):
    position = {node: i for i, node in enumerate(order)}
    return all(position[value.producer()] < position[node] for node in order for value in graph.reads[node])


def acyclic(graph, groups):
    """Whether the groups have a running order, found by repeatedly taking any whose inputs are all there."""
    left = [set(group) for group in groups] + [{n} for n in graph.nodes if not any(n in group for group in groups)]
    done = set()
    while ready := [g for g in left if all(v.producer() in done | g for node in g for v in graph.reads[node])]:
        done.update(*ready)
        left = [group for group in left if group not in ready]
    return not left


@settings(max_examples=400)
@given(graphs(), st.data())
def test_each_node_runs_once_in_order_on_the_first_provider_whose_claim_makes_no_cycle(graph, data):
    claimants, granted, want = [], [], {}
    for name in "ab":
        labels = {node: data.draw(st.integers(-3, 4)) for node in graph.nodes}
        groups = [group for label in range(5) if (group := [node for node in graph.nodes if labels[node] == label])]
        claimants.append(Claimant(name, groups))
        for group in groups:
            if want.keys().isdisjoint(group) and acyclic(graph, [*granted, group]):
                granted.append(group)
                want.update(dict.fromkeys(group, name))

    partitions = splice_partition(graph, [*claimants, Claimant("last", singles(graph.nodes))])

    order = [node for partition in partitions for node in partition.nodes]
    assert sorted(order, key=graph.nodes.index) == list(graph.nodes)
    assert runs_in_order(graph, order)
    assert all(want.get(node, "last") == partition.provider for partition in partitions for node in partition.nodes)
    assert all(any(set(group) <= set(partition.nodes) for partition in partitions) for group in granted)


@settings(max_examples=200)
@given(graphs(), st.data())
def test_handing_back_islands_keeps_every_node_and_the_order(graph, data):
    cheap, real = (data.draw(st.sets(st.sampled_from(graph.nodes))) for _ in range(2))
    groups = [sorted(cheap, key=graph.nodes.index)[i : i + 2] for i in range(0, len(cheap), 2)]
    claimants = [
        Claimant("cheap", groups, False),
        Claimant("real", singles(real)),
        Claimant("last", singles(graph.nodes)),
    ]
    order = [node for partition in splice_partition(graph, claimants) for node in partition.nodes]
    assert sorted(order, key=graph.nodes.index) == list(graph.nodes)
    assert runs_in_order(graph, order)


@given(graphs(max_nodes=6), st.data())
def test_two_providers_get_the_fewest_partitions_possible(graph, data):
    first = data.draw(st.sets(st.sampled_from(graph.nodes)))
    partitions = splice_partition(graph, [Claimant("a", singles(first)), Claimant("b", singles(graph.nodes))])
    orders = (order for order in itertools.permutations(graph.nodes) if runs_in_order(graph, order))
    assert len(partitions) == min(len(list(itertools.groupby(order, first.__contains__))) for order in orders)


def test_a_claim_that_would_make_a_cycle_is_refused_with_the_reason():
    graph = make_graph([[], [0], [1]])
    greedy = Claimant("greedy", [ends := [graph.nodes[0], graph.nodes[2]]])
    assert indices(splice_partition(graph, [greedy, Claimant("last", singles(graph.nodes))])) == [("last", [0, 1, 2])]
    assert [(nodes, "cycle" in reason) for nodes, reason in greedy.refused] == [(ends, True)]


def test_a_cheap_island_is_handed_back_only_if_someone_takes_it():
    graph = make_graph([[], [0], [1]])
    cheap = Claimant("cheap", [[graph.nodes[1]]], worthwhile=False)
    assert indices(splice_partition(graph, [cheap, Claimant("last", singles(graph.nodes))])) == [("last", [0, 1, 2])]
    assert "too little work" in cheap.refused[0][1]
    picky = Claimant("last", singles(graph.nodes[::2]))
    assert indices(splice_partition(graph, [cheap, picky])) == [("last", [0]), ("cheap", [1]), ("last", [2])]


def test_a_long_graph_needs_no_recursion():
    graph = make_graph([[i - 1] if i else [] for i in range(20_000)])
    pairs = [graph.nodes[i : i + 2] for i in range(0, 20_000, 4)]
    assert len(splice_partition(graph, [Claimant("a", pairs), Claimant("b", singles(graph.nodes))])) == 10_000
