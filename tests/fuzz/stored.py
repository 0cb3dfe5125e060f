"""Generated graphs, whose stored plans must give every bit of a fresh compile's results, and the same explanation."""

import tempfile

import splice
from fuzz.graphs import answers, generate
from support.stored import bits, compile_ahead, has_compiled


def findings(seed, _):
    case, provider = generate(seed), "numpy" if seed % 4 == 0 else "fused"
    threads, is_random = 1 + seed % 3, b"Random" in case.model

    def outcome(folder, runs):
        options = splice.SessionOptions(cache_dir=folder, intra_op_num_threads=threads, log_severity_level=4)
        with splice.InferenceSession(case.model, options, [provider]) as opened:
            explanation = opened.explain().to_dict()
            results = answers(opened, runs)
            return explanation, None if is_random else bits(results), has_compiled(opened), None not in results

    *fresh, _, all_ran = outcome("", case.feeds)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as ahead:
        outcome(folder, case.feeds[:1])
        compile_ahead(case.model, ahead, [(provider, {})], case.feeds[:1], intra_op_num_threads=1 + seed % 2)
        for name, place, runs, may_compile in [
            ("from the first feeds' plan", folder, case.feeds, True),
            ("from all feeds' plan", folder, case.feeds, not all_ran),
            ("from a portable plan, for its feeds", ahead, case.feeds[:1], False),
            ("from a portable plan", ahead, case.feeds, True),
        ]:
            explanation, results, compiled, _ = outcome(place, runs)
            if explanation != fresh[0] or (results and results != fresh[1][: len(runs)]):
                yield f"{provider} {name}: the {'results differ' if explanation == fresh[0] else 'explanation differs'}"
            elif compiled and not may_compile:
                yield f"{provider} {name}: it compiled"
