"""The `splice` command."""

from __future__ import annotations

import argparse
import contextlib
import errno
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import splice
from splice.errors import SpliceError
from splice.system.imports import imported
from splice.system.machine import usable_cores
from splice.system.wording import memory_text

_PROVIDER = "a name, or NAME:KEY=VALUE,... with options"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A legacy code page lacks most characters.
    arguments = _parser().parse_args(argv)
    status = 0
    try:
        module, function = arguments.command.split(".")
        if getattr(imported(f"{__name__}.{module}"), function)(arguments) is False:
            status = 1
        if sys.stdout:  # It is None if the command was started with it closed.
            sys.stdout.flush()
    except SpliceError as error:
        print(f"splice: error: {error}", file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"splice: error: {memory_text(error)}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader has seen enough, as with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        print(f"splice: error: The output cannot be written: {error.strerror}. Free some space.", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="splice", description="Run ONNX models, and see which node runs where.")
    parser.add_argument("--version", action="version", version=f"splice {splice.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: str, purpose: str) -> argparse.ArgumentParser:
        """`function` is MODULE.NAME in this folder. It is imported only if the command is given."""
        made = subparsers.add_parser(name, help=purpose, description=purpose)
        made.set_defaults(command=function)
        return made

    command("demo", "demo.show", "classify a few digits with a bundled model")

    run = _model(command("run", "commands.run", "run a model on inputs from files"))
    _inputs(_placed(run))
    run.add_argument("--top", type=_positive, metavar="K", help="print the K highest scores of each row")
    run.add_argument("--output", type=Path, metavar="OUT.npz", help="save all outputs")

    explain = _model(command("explain", "commands.explain", "show partitions, transfers and declined nodes"))
    _inputs(_placed(explain))
    explain.add_argument("--json", action="store_true", help="print JSON")
    explain.add_argument("--html", type=Path, metavar="FILE", help="save a page that draws the graph")

    bench = _timing(command("bench", "commands.bench", "time a model, perhaps beside another runtime"))
    bench.add_argument("--against", nargs="+", action="extend", default=[], choices=["onnxruntime", "openvino"])
    bench.add_argument("--seconds", type=_amount, default=5, metavar="S", help="default: %(default)s")

    profile = _timing(command("profile", "commands.profile", "show the time that each kernel takes"))
    profile.add_argument("--trace", type=Path, metavar="FILE.json", help="save a trace that Perfetto opens")
    profile.add_argument("--runs", type=_positive, default=11, metavar="N", help="default: %(default)s")
    profile.add_argument("--top", type=_positive, default=25, metavar="K", help="lines (default: %(default)s)")

    _training(_model(command("train", "commands.train", "fine-tune a model on the arrays of an .npz file")))

    _batch(_model(command("batch", "commands.batch", "score every row of a file or folder")))

    _generation(command("generate", "generate.answer", "answer a prompt with a language model"))

    ahead = _model(command("compile", "caching.compile_model", "store a model's plan ahead of time, to ship it"))
    ahead.add_argument("--cache", metavar="DIR", help="the folder to fill (default: the user's cache)")
    ahead.add_argument("--target", metavar="T", help="such as avx2, for any CPU with it (default: this model of CPU)")
    _inputs(ahead)

    cache = command("cache", "caching.manage", "list or clear the stored plans")
    cache.add_argument("action", nargs="?", choices=["list", "clear"], default="list", help="default: %(default)s")
    cache.add_argument("--cache", metavar="DIR", help="default: the user's cache")

    command("providers", "providers.show", "list the installed providers")

    new = command("new-provider", "commands.new_provider", "write a provider's package to start from")
    new.add_argument("name", metavar="NAME")
    new.add_argument("folder", type=Path, metavar="DIR")

    conform = command("conform", "commands.conform", "test all that a provider claims")
    conform.add_argument("name", type=_provider, metavar="NAME", help=_PROVIDER)
    conform.add_argument("--json", type=Path, metavar="FILE", help="save the report")
    conform.add_argument("--operators", nargs="+", metavar="OP", help="only these rows of the table")
    conform.add_argument("--cases", type=Path, metavar="DIR", help="further cases, laid out like saved failures")
    conform.add_argument("--failures", default="conformance-failures", metavar="DIR", help="default: %(default)s")
    conform.add_argument("--timeout", type=_amount, default=20, metavar="S", help="per case (default: %(default)s)")

    compare = _model(command("compare", "commands.compare", "find the first node at which a provider goes wrong"))
    _inputs(compare)
    compare.add_argument(
        "--tolerance", type=_amount, help="relative to a tensor's largest value (default: 0.001, or by precision)"
    )
    return parser


def _model(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the arguments of a command that opens a model."""
    parser.add_argument("model", metavar="MODEL", help="an .onnx file")
    return _providers(parser)


def _providers(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "--provider",
        action="extend",
        nargs="+",
        type=_provider,
        metavar="P",
        help=f"{_PROVIDER}, in order of priority (default: fused, numpy)",
    )
    return parser


def _training(parser: argparse.ArgumentParser) -> None:
    default = "default: %(default)s"
    parser.add_argument("data", type=Path, metavar="DATA.npz", help="an array for each input, and the labels")
    parser.add_argument("--output", type=Path, required=True, metavar="OUT.onnx")
    parser.add_argument("--labels", metavar="KEY", help="default: labels, y, or the one array that is no input")
    parser.add_argument("--loss", default="cross_entropy", help="or mse, l1, bce_with_logits, or an output's name")
    parser.add_argument("--optimizer", default="adamw", choices=["sgd", "adam", "adamw"], help=default)
    parser.add_argument("--learning-rate", type=_amount, default=1e-3, metavar="R", help=default)
    parser.add_argument("--momentum", type=_fraction, default=0.0, metavar="M", help="for sgd")
    parser.add_argument("--trainable", action="extend", nargs="+", metavar="PATTERN", help="default: every weight")
    parser.add_argument("--epochs", type=_positive, default=10, metavar="N", help=default)
    parser.add_argument("--batch-size", type=_positive, default=32, metavar="N", help=default)
    parser.add_argument("--validation", type=_fraction, default=0.1, metavar="F", help=f"share held out ({default})")
    parser.add_argument("--seed", type=_whole, default=0, metavar="N", help=default)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--threads", type=_positive, metavar="N", help="default: all cores")
    parser.add_argument(
        "--checkpoint", type=Path, metavar="FILE", help="keep it here (default: OUT.onnx.ckpt, until done)"
    )
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint, if there is one")
    parser.add_argument("--quantize", action="store_true", help="store the weights as int8")


def _batch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="INPUT", help="Parquet, CSV or JSON Lines: a file, or a folder of them")
    parser.add_argument("output", metavar="OUTPUT", help="a new folder, or one that this command left unfinished")
    parser.add_argument("--batch-size", type=_positive, default=32, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--keep", action="extend", nargs="+", default=[], metavar="COLUMN", help="copy it to the output"
    )
    parser.add_argument(
        "--column",
        action="extend",
        nargs="+",
        default=[],
        type=_pair,
        metavar="INPUT=COLUMN",
        help="or a column for each feature: X=a,b,c or X=f*",
    )
    parser.add_argument("--ray", metavar="local|ADDRESS", help="run on Ray (default: in this process)")
    parser.add_argument("--workers", type=_positive, metavar="N", help="on Ray (default: enough to fill the cluster)")


def _generation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="from onnxruntime-genai's builder or Optimum; or a file of it")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    parser.add_argument("--max-new-tokens", type=_positive, metavar="N", help="default: until the model ends")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's)")
    parser.add_argument("--top-k", type=_whole, metavar="K", help="draw from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest whose chances sum to P")
    parser.add_argument("--seed", type=_whole, metavar="N", help="default: another each time")
    _providers(parser).add_argument("--threads", type=_positive, metavar="N", help="default: all cores")


def _provider(text: str) -> tuple[str, dict[str, Any]]:
    """A provider's name and options, from NAME or NAME:KEY=VALUE,KEY=VALUE. A value is TOML, or else a string."""
    name, _, rest = text.partition(":")
    options: dict[str, Any] = {}
    for setting in filter(None, rest.split(",")):
        key, equals, value = setting.partition("=")
        if not equals:
            raise argparse.ArgumentTypeError(f"options are written NAME:KEY=VALUE,KEY=VALUE, but got {text!r}")
        try:
            options[key] = imported("tomllib").loads(f"value = {value}")["value"]
        except ValueError:
            options[key] = {"True": True, "False": False}.get(value, value)
    return name, options


def _pair(text: str) -> tuple[str, str]:
    name, _, column = text.partition("=")
    if not (name and column):
        raise argparse.ArgumentTypeError(f"{text!r} is not INPUT=COLUMN")
    return name, column


def _timing(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the arguments of a command that times a model."""
    _inputs(_placed(_model(parser)))
    parser.add_argument("--threads", type=_positive, default=usable_cores(), metavar="N", help="default: %(default)s")
    return parser


def _placed(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    purpose = "follow the providers' order, or time them and keep the fastest (default: %(default)s)"
    parser.add_argument("--placement", choices=["ordered", "measured"], default="ordered", help=purpose)
    return parser


def _inputs(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that give feeds."""
    parser.add_argument(
        "--input",
        action="extend",
        nargs="+",
        default=[],
        metavar="[NAME=]FILE",
        help=".npy, .npz, ONNX .pb, numbers as text, or CSV with a column per input; unnamed files go in order",
    )
    purpose = "the size of an open dimension; without --input, feeds are made up"
    parser.add_argument("--dim", action="extend", nargs="+", default=[], metavar="NAME=SIZE", help=purpose)


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number, but is {text!r}")


def _fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number from 0 to under 1, but is {text!r}")


def _whole(text: str, minimum: int = 0) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least {minimum}, but is {text!r}")
    return int(text)


def _positive(text: str) -> int:
    return _whole(text, 1)
