"""The `splice` command."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import splice
from splice.cli import demo, inputs, outputs
from splice.errors import SpliceError
from splice.plugins.lineup import start
from splice.plugins.registry import Listing, Registry


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.command(arguments)
        sys.stdout.flush()
    except SpliceError as error:
        print(f"splice: error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader has seen enough, as with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="splice", description="Run ONNX models, and see which node runs where.")
    parser.add_argument("--version", action="version", version=f"splice {splice.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", metavar="MODEL", help="an .onnx file")
    model.add_argument(
        "--provider", action="extend", nargs="+", metavar="P", help="in order of priority (default: fused, numpy)"
    )

    commands.add_parser("demo", help="classify a few digits with a bundled model").set_defaults(command=demo.show)

    run = commands.add_parser("run", parents=[model], help="run a model on inputs from files")
    run.add_argument(
        "--input",
        action="extend",
        nargs="+",
        default=[],
        metavar="[NAME=]FILE",
        help=".npy, .npz, ONNX .pb, or numbers as text; files without a name fill the model's inputs in order",
    )
    run.add_argument("--top", type=_positive, metavar="K", help="print the K highest scores of each row")
    run.add_argument("--output", type=Path, metavar="OUT.npz", help="save all outputs")
    run.set_defaults(command=_run)

    explain = commands.add_parser("explain", parents=[model], help="show partitions, transfers and declined nodes")
    explain.add_argument("--json", action="store_true", help="print JSON")
    explain.set_defaults(command=_explain)

    commands.add_parser("providers", help="list the installed providers").set_defaults(command=_providers)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, but is {text!r}")
    return int(text)


def _run(arguments: argparse.Namespace) -> None:
    with splice.InferenceSession(arguments.model, providers=arguments.provider) as session:
        values = session.run(None, inputs.read_feeds(arguments.input, session._open().inputs))
        results = {output.name: value for output, value in zip(session.get_outputs(), values, strict=True)}
    if arguments.output:
        outputs.save(results, arguments.output)
    for name, value in results.items():
        print(*outputs.describe(name, value, arguments.top), sep="\n")


def _explain(arguments: argparse.Namespace) -> None:
    options = splice.SessionOptions(log_severity_level=3)  # The explanation holds the warnings.
    with splice.InferenceSession(arguments.model, options, arguments.provider) as session:
        explanation = session.explain()
    print(json.dumps(explanation.to_dict(), indent=2) if arguments.json else explanation)


def _providers(_: argparse.Namespace) -> None:
    rows = [("NAME", "DEVICE", "ORIGIN", "STATUS"), *map(_provider_row, Registry().listings())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _provider_row(listing: Listing) -> tuple[str, str, str, str]:
    problem = listing.problem
    if listing.spec:
        try:
            member = start(listing.spec, {})
            member.close()
            return listing.name, member.device.name, listing.origin, "available"
        except SpliceError as error:
            problem = str(error)
    return listing.name, "-", listing.origin, f"unavailable: {problem}"
