"""The work of a load and a first run is linear in a node's inputs and outputs. It is counted in calls."""

import sys

import pytest

from support.models import PROVIDERS, alone, assert_close, graph, normal, oracle


def names(letter, count):
    return [f"{letter}{i}" for i in range(count)]


def of_feeds(operator, count):
    feeds = {name: normal(2, 3, seed=i) for i, name in enumerate(names("x", count))}
    return graph(f"y = {operator}({', '.join(feeds)})", feeds, dynamic=True), feeds


def of_results(operator, count):
    feeds, weights = {"x": normal(2, 3)}, {name: normal(3, seed=i) for i, name in enumerate(names("w", count))}
    sums = " ".join(f"a{i} = Add(x, w{i})" for i in range(count))
    return graph(f"{sums} y = {operator}({', '.join(names('a', count))})", feeds, **weights), feeds


def into_outputs(operator, count):
    feeds, outputs = {"x": normal(2 * count - 1, 3)}, names("y", count)
    body = f"{', '.join(outputs)} = {operator}<num_outputs = {count}>(x)"
    return graph(body, feeds, " ".join(outputs), dynamic=True), feeds


def calls(provider, data, feeds):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        results = alone(data, provider).run(None, feeds)
    finally:
        sys.setprofile(None)
    assert_close(results, oracle(data, feeds))
    return count


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("build", "operator"),
    [(of_feeds, "Concat<axis = 1>"), (of_feeds, "Max"), (of_results, "Concat<axis = 1>"), (into_outputs, "Split")],
)
def test_four_times_the_width_takes_about_four_times_the_calls(provider, build, operator):
    narrow, wide = build(operator, 50), build(operator, 200)
    for data, feeds in (narrow, wide):  # Imports and generated code are not counted.
        alone(data, provider).run(None, feeds)
    assert calls(provider, *wide) < 5 * calls(provider, *narrow)
