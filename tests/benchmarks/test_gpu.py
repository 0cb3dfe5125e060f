import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Jobs that misbehave, for the supervisor. It imports a job's task by name, and finds these through `sitecustomize`.
TASKS = """
import os, signal, subprocess, sys, time, types

def answer(channel, name):
    with channel.step(name), channel.alone():
        pass

def crash(channel, name):
    with channel.step(name), channel.alone():
        os.kill(os.getpid(), signal.SIGKILL)

def hang_alone(channel, name):
    with channel.step(name), channel.alone():
        time.sleep(600)

def throw(channel, name):
    with channel.step(name):
        raise ValueError("on purpose")

def tick(channel, name):
    script = "import time\\nwhile True: print(end='.', flush=True); time.sleep(0.005)"
    with open(channel.folder / "ticks", "w") as ticks:
        subprocess.run([sys.executable, "-c", script], stdout=ticks)

def listen(channel, name):
    def ticks_during(seconds):
        before = ticks.stat().st_size
        time.sleep(seconds)
        return ticks.stat().st_size - before

    ticks = channel.folder / "ticks"
    with channel.step(name) as result:
        while not ticks.exists() or not ticks_during(0.05):
            time.sleep(0.01)
        with channel.alone():
            time.sleep(0.2)
            result.facts["ticks"] = ticks_during(0.2)
        while not ticks_during(0.05):
            pass
    os.kill(os.getppid(), signal.SIGUSR2)

sys.modules["benchmarks.gpu.tasks"] = types.SimpleNamespace(**globals())
"""


@pytest.fixture(autouse=True)
def importable_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def command(report, *arguments):
    line = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--report", report, *arguments]
    return subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=500)


def supervise(folder, tasks, after=None, turn=60):
    """The results of one job for each task. A job ends the run by sending SIGUSR2."""
    from benchmarks.gpu.supervisor import Job, Limits, Supervisor

    (folder / "sitecustomize.py").write_text(TASKS)
    jobs = [Job(name, f"tasks.{name}", {"name": name}, [name], (after or {}).get(name)) for name in tasks]
    supervisor = Supervisor(ROOT, folder, time.monotonic() + 100, Limits(turn=turn))
    before = signal.signal(signal.SIGUSR2, lambda *_: supervisor.interrupt())
    try:
        supervisor.run(jobs, len(jobs), {**os.environ, "PYTHONPATH": str(folder)})
    finally:
        signal.signal(signal.SIGUSR2, before)
    return supervisor.results


def test_the_checks_and_every_engine_pass_on_the_cpu(tmp_path):
    done = command(tmp_path / "report.md", "--models", "bert")
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0 and "**Clean**" in done.stdout and "**Clean**" in report, report + done.stderr
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines()]
    engines = {row[3] for row in rows if row[:1] == ["bert"] and row[-1] == "passed"}
    assert engines == {"eager", "torch.compile", "splice", "splice+compile", "onnxruntime"}
    checks = {row[0] for row in rows if row[1:2] == ["passed"]}
    assert checks >= {"conformance, float16", "conformance, compile", "device tests", "training step"}


def test_what_misses_the_deadline_is_reported_as_not_run(tmp_path):
    done = command(tmp_path / "report.md", "--minutes", "0.005")
    assert done.returncode == 0, done.stderr
    assert "**Incomplete**" in done.stdout and "because the time ran out" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("name", ["resnet50", "bert", "vit", "llama"])
def test_an_answer_to_other_feeds_is_beyond_every_limit(name):
    from benchmarks.gpu.answers import SEEDS, relative_error
    from benchmarks.gpu.models import MODELS
    from benchmarks.gpu.plan import ERROR_LIMITS

    model = MODELS["cpu"][name]
    module = model.build()
    stale, right = (module(**model.feeds(1, seed)) for seed in SEEDS)
    assert 2 * max(ERROR_LIMITS.values()) < relative_error(stale, right) < 10


def test_the_others_go_on_after_a_job_raises_crashes_or_hangs(tmp_path):
    tasks = ["throw", "crash", "hang_alone", "answer", "tick"]
    results = supervise(tmp_path, tasks, after={"tick": "crash"}, turn=2)
    assert [results[name].status for name in tasks] == ["fault", "fault", "fault", "passed", "not run"]
    assert "ValueError: on purpose" in results["throw"].detail
    assert "crashed" in results["crash"].summary
    assert "hung" in results["hang_alone"].summary


def test_a_jobs_own_children_are_paused_during_a_turn_and_killed_at_the_end(tmp_path):
    results = supervise(tmp_path, ["tick", "listen"])
    assert results["listen"].status == "passed" and results["listen"].facts == {"ticks": 0}
    assert results["tick"].status == "not run"
    time.sleep(0.2)
    ticks = (tmp_path / "ticks").read_text()
    time.sleep(0.2)
    assert (tmp_path / "ticks").read_text() == ticks
