"""What is checked and timed, and how it is divided into jobs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.supervisor import Job

ROOT = Path(__file__).resolve().parents[2]
MACHINE = "machine"

MODELS = ("llama", "bert", "vit", "resnet50")  # Those that take longest to compile start first.
PRECISIONS = ("float32", "tf32", "float16", "bfloat16")
BATCHES = {"cuda": (1, 32), "cpu": (1, 4)}
ERROR_LIMITS = {"float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}

EAGER, COMPILED, PEER = "eager", "torch.compile", "onnxruntime"
SPLICE: dict[str, dict[str, bool]] = {
    "splice": {},
    "splice+graphs": {"cuda_graphs": True},
    "splice+compile": {"compile": True},
    "splice+compile+graphs": {"compile": True, "cuda_graphs": True},  # It finds the line before it in Inductor's cache.
}
ENGINES = (EAGER, COMPILED, *SPLICE, PEER)

# Operators for the conformance kit: each of CUDA's libraries, indices that may be bad, and sizes that depend on data.
SAMPLE = {
    "cuda": [
        *("Attention", "Conv", "Gather", "Gelu", "Gemm", "LSTM", "LayerNormalization", "MaxPool", "NonZero"),
        *("RMSNormalization", "ReduceSum", "ScatterND", "Softmax", "TopK"),
    ],
    "cpu": ["LayerNormalization", "NonZero"],
}
COMPILED_SAMPLE = {"cuda": ["GroupNormalization", "LpNormalization", "NonZero", "RotaryEmbedding"], "cpu": ["LRN"]}
KIT_WORKERS = 4

_TORCH_TESTS, _THREADS_TEST = "tests/providers/torch", "test_threads_share_cuda_graphs"
# Each check's paths and keywords for pytest. A test that runs on several devices has the device in its name.
TESTS = {
    "cuda": {
        "CUDA tests": ([f"{_TORCH_TESTS}/test_cuda.py"], f"not {_THREADS_TEST}"),
        "threads share CUDA graphs": ([f"{_TORCH_TESTS}/test_cuda.py"], _THREADS_TEST),
        "provider tests on CUDA": ([_TORCH_TESTS], "cuda and not test_cuda.py and not test_compile.py"),
        "generation and training tests on CUDA": (
            ["tests/generate/test_devices.py", "tests/training/test_against_torch.py"],
            "cuda",
        ),
    },
    "cpu": {"device tests": ([f"{_TORCH_TESTS}/test_device.py"], "not standard_case")},
}
COMPILED_TESTS = {"cuda": {"compile tests on CUDA": ([f"{_TORCH_TESTS}/test_compile.py"], "cuda")}, "cpu": {}}


class Line(NamedTuple):
    """One timing."""

    model: str
    precision: str
    batch: int
    engine: str

    @property
    def name(self) -> str:
        return f"{self.model}, {self.precision}, batch {self.batch}, {self.engine}"

    @property
    def side(self) -> str:
        """The library that runs it."""
        return "splice" if self.engine in SPLICE else PEER if self.engine == PEER else "pytorch"


def precision_options(precision: str) -> dict[str, Any]:
    """The provider's options for a precision."""
    return {"float32": {}, "tf32": {"allow_tf32": True}}.get(precision, {"precision": precision})


@dataclass(frozen=True)
class Plan:
    """What the command line asks for."""

    device: str
    """"cuda" or "cpu"."""
    models: Sequence[str] = MODELS
    precisions: Sequence[str] = PRECISIONS
    checks: bool = True
    timings: bool = True
    compile: bool = True

    def machine_job(self) -> Job:
        return Job(MACHINE, "machine.describe", {"device": self.device}, [MACHINE])

    def jobs(self, has_peer: bool) -> list[Job]:
        """All other jobs, in the order in which they get a free core."""
        lines = [line for line in self.lines() if has_peer or line.engine != PEER]
        exports = [
            Job(f"export {model}", "export.export", {"device": self.device, "model": model}, [f"export {model}"])
            for model in dict.fromkeys(line.model for line in lines)
        ]
        return [*exports, *self.check_jobs(), *self._timing_jobs(lines)]

    def lines(self) -> list[Line]:
        every = map(Line._make, product(self.models, self.precisions, BATCHES[self.device], ENGINES))
        return list(filter(self._is_timed, every)) if self.timings else []

    def _is_timed(self, line: Line) -> bool:
        options = SPLICE.get(line.engine, {})
        compiles = line.engine == COMPILED or "compile" in options
        if line.engine == PEER and line.precision != "float32":  # It computes in the types of the file.
            return False
        if compiles and (line.precision == "tf32" or not self.compile):
            return False
        if self.device == "cuda":
            return True
        if line.precision == "tf32" or "cuda_graphs" in options:
            return False
        first_precision = next(name for name in self.precisions if name != "tf32")
        return not compiles or (line.precision, line.batch) == (first_precision, BATCHES["cpu"][-1])

    def _timing_jobs(self, lines: Sequence[Line]) -> Iterator[Job]:
        groups: dict[str, list[Line]] = defaultdict(list)
        # If time runs out, whole precisions are missing rather than one side of every comparison.
        for line in sorted(lines, key=lambda line: (line.precision == "bfloat16", line.precision != "float16")):
            groups[self._job_name(line)].append(line)
        for name, group in groups.items():
            group.sort(key=lambda line: ENGINES.index(line.engine))  # A crash in compiled code then loses the least.
            after = None if group[0].side == "pytorch" else f"export {group[0].model}"
            arguments = {"device": self.device, "lines": group}
            yield Job(name, "timings.measure", arguments, [line.name for line in group], after)

    def _job_name(self, line: Line) -> str:
        """Lines share a job to save its start, as long as no job has much more to compile than the others."""
        if self.device == "cpu" or line.side == PEER:
            return f"{line.side} {line.model}"
        name = f"{line.side} {line.model} {'float32' if line.precision == 'tf32' else line.precision}"
        return f"{name} batch {line.batch}" if line.side == "splice" else name

    def check_jobs(self) -> list[Job]:
        if not self.checks:
            return []
        jobs = self._conformance_jobs()
        tests = {**COMPILED_TESTS[self.device], **TESTS[self.device]} if self.compile else TESTS[self.device]
        for name, (paths, keywords) in tests.items():
            jobs.append(_check(name, "suite.run_tests", paths=paths, keywords=keywords))
        if self.device == "cpu":
            jobs.append(_check("threads share a session", "network.run_in_threads", device=self.device))
        return [*jobs, _check("training step", "network.train", device=self.device)]

    def _conformance_jobs(self) -> list[Job]:
        def job(name: str, operators: Sequence[str], runs: dict[str, dict[str, Any]]) -> Job:
            arguments = {"device": self.device, "operators": operators, "runs": runs}
            slots = KIT_WORKERS // 2 if self.device == "cuda" else 1  # Its workers spend half their time waiting.
            return Job(name, "conformance.conform", arguments, list(runs), slots=slots)

        runs = {f"conformance, {name}": precision_options(name) for name in self.precisions if name != "tf32"}
        if self.device == "cuda":
            runs["conformance, cuda_graphs"] = {"cuda_graphs": True}
        jobs = [job("conformance", SAMPLE[self.device], runs)] if runs else []
        if self.compile:
            name = "conformance, compile"
            jobs.insert(0, job(name, COMPILED_SAMPLE[self.device], {name: {"compile": True}}))
        return jobs


def _check(name: str, task: str, **arguments: object) -> Job:
    return Job(name, task, {"name": name, **arguments}, [name])
