"""How often each operator from outside the standard occurs in the generated graphs. From the folder `tests`:

    python -m fuzz.contrib FIRST_SEED END_SEED

The second count is of the graphs that onnxruntime runs too. On the others it gives no opinion.
"""

import argparse
import os
from collections import Counter

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx

from fuzz.graphs import PEER, Subject, generate

_FORMS = {"causal", "sliding_window_cache"}


def _names(model):
    for node in onnx.ModelProto.FromString(model).graph.node:
        if node.domain or not onnx.defs.has(node.op_type):
            yield node.op_type
            yield from (f"{node.op_type} with {each.name}" for each in node.attribute if each.name in _FORMS)


def _peer_runs(case):
    try:
        Subject(PEER).open(case.model).run(None, case.feeds[0])
    except Exception:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    arguments = parser.parse_args()
    graphs, judged = Counter(), Counter()
    for case in map(generate, range(arguments.first, arguments.end)):
        names = set(_names(case.model))
        graphs.update(names)
        if names and _peer_runs(case):
            judged.update(names)
    for name in sorted(graphs):
        print(f"{graphs[name]:6} {judged[name]:6}  {name}")


if __name__ == "__main__":
    main()
