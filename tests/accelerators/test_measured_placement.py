"""The providers here sleep, so that the outcome does not depend on the machine."""

import json
import re
import time

import numpy as np
import pytest

import splice
from splice.cli import main
from support.cards import CHAIN, Card, reasons, run_chain, spec
from support.models import normal, session

NAP = 0.004


def napping(name, slow_at, ops=("MatMul", "Relu"), **options):
    def after(node, y):
        time.sleep(NAP * slow_at.get(node.name, 0))
        return y

    return spec(name), {"after": after, "ops": ops, **options}


def test_a_slower_provider_is_left_out_and_explain_says_so():
    opened = session(CHAIN, napping("card", {"first": 5}), "fused", placement="measured")
    assert "until the first run" in str(opened.explain())
    assert run_chain(opened) == ["fused"] * 5
    assert "Kept: without card" in str(opened.explain()) and "measured" in reasons(opened)["first"]
    assert opened.run(["b"], {"x": normal(1, 32)})[0].shape == (1, 32)


def test_a_faster_provider_stays():
    opened = session(CHAIN, napping("card", {}), napping("other", {"first": 5}), placement="measured")
    assert run_chain(opened) == ["card"] * 5


def test_transfers_count():
    far = splice.Device("far", np.array, lambda x: time.sleep(10 * NAP) or x)
    opened = session(CHAIN, napping("card", {}, device=far), napping("other", {"first": 1}), placement="measured")
    assert run_chain(opened) == ["other"] * 5


def test_a_provider_keeps_only_the_partitions_at_which_it_is_faster():
    card, other = napping("card", {"first": 5}, ["MatMul"]), napping("other", {"/tail/1": 5})
    assert run_chain(session(CHAIN, card, other, placement="measured")) == ["other"] * 2 + ["card"] * 3


def test_a_candidate_that_cannot_run_the_model_is_passed_over():
    providers = napping("card", {"first": 1}), napping("other", {}, ["Relu"])
    opened = session(CHAIN, *providers, placement="measured", allow_fallback=False)
    assert run_chain(opened) == ["card"] * 5 and "without card, which failed" in str(opened.explain())


def test_what_a_losing_candidate_had_to_warn_of_is_dropped():
    def refuse(node, y):
        time.sleep(5 * NAP)
        raise splice.Unsupported("not today")

    opened = session(CHAIN, (spec(), {"after": refuse}), "fused", placement="measured")
    assert run_chain(opened) == ["fused"] * 5 and opened.explain().to_dict()["warnings"] == []


def test_the_choice_is_stored(tmp_path):
    calls = []

    class Slow(Card):
        def __init__(self):
            super().__init__(after=lambda node, y: calls.append(time.sleep(NAP)) or y)

    for expects_calls in (True, False):
        calls.clear()
        with session(CHAIN, spec(kind=Slow), "fused", placement="measured", cache_dir=tmp_path) as opened:
            assert run_chain(opened) == ["fused"] * 5 and "Kept: without card" in str(opened.explain())
        assert bool(calls) == expects_calls
    assert run_chain(session(CHAIN, spec(kind=Slow), "fused", cache_dir=tmp_path)) == ["card"] * 5


def test_an_explanation_with_feeds_has_times_and_bytes():
    device = splice.Device("card", np.array, np.array)
    explanation = session(CHAIN, napping("card", {"first": 2}, device=device)).explain({"x": normal(4, 32)})
    plain = explanation.to_dict()
    assert plain["partitions"][0]["seconds"] >= 2 * NAP and [each["bytes"] for each in plain["transfers"]] == [512, 512]
    assert "cpu -> card, 512 bytes" in str(explanation) and '"bytes":512' in explanation.to_html()


def test_the_commands_page_has_times(tmp_path, capsys):
    (path := tmp_path / "chain.onnx").write_bytes(CHAIN)
    assert main(["explain", str(path), "--html", str(page := tmp_path / "page.html")]) == 0
    assert re.search(r'"seconds":\d', page.read_text())
    capsys.readouterr()
    assert main(["explain", str(path), "--placement", "measured", "--json"]) == 0
    assert "was measured" in json.loads(capsys.readouterr().out)["placement"][0]


def test_an_unknown_placement_is_refused():
    with pytest.raises(splice.errors.InvalidArgument, match="'ordered' or 'measured'"):
        session(CHAIN, placement="fastest")
