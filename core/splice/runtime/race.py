"""Measured placement: time a model with fewer nodes for the providers that come first, and keep the fastest plan."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from splice.errors import Fail, InvalidArgument, Terminated
from splice.runtime.plan import Choice, Handover, Plan, PlanRequest, Withheld
from splice.runtime.runner import Runner, Services
from splice.runtime.steps import Action, Compute
from splice.runtime.supervision import steps_run_by
from splice.runtime.timing import step_costs
from splice.system.log import HeldWarnings

MIN_ROUNDS, MAX_ROUNDS = 3, 50
ROUND_SECONDS = 0.5  # Beyond the first rounds, no more begin after this.
HOPELESS = 3  # A candidate that takes this many times the best time is not run again.
MARGIN = 0.97  # A candidate has to beat those that follow the user's order more closely by this much.
_PAUSE = 0.002  # Between candidates, for the other's threads to stop spinning.
_SLOWER = "measured: the next provider is faster"

Feeds = Mapping[str, Any]


@dataclass
class _Candidate:
    name: str
    runner: Runner | None
    seconds: list[float] = field(default_factory=list)


def fastest(ordered: Runner, services: Services, feeds: Feeds) -> tuple[Runner, Choice]:
    """The best of the candidates, of which `ordered` is the first. Feeds on which it fails raise as in any run."""
    with steps_run_by(None):  # A profile shows the run that follows, and not these.
        ordered.run(feeds)
        race = _Race(services, feeds)
        candidates = [_Candidate("in the order given", ordered), *race.rivals(ordered)]
        race.time([each for each in candidates if each.runner])
        best = candidates[0]
        for each in candidates:
            if each.runner and min(each.seconds) < MARGIN * min(best.seconds):
                best = each
        for each in candidates:
            if each.runner and each is not best:
                services.compiler.discard(each.runner.plan)
        assert best.runner
        ranked = [best, *(each for each in candidates if each is not best)]
        times = tuple((each.name, min(each.seconds, default=None)) for each in ranked)
        steps = tuple((seconds, size) for seconds, size in step_costs(partial(best.runner.run, feeds), MIN_ROUNDS))
        return best.runner, Choice(best.runner.plan.request.withheld, times, steps)


class _Race:
    def __init__(self, services: Services, feeds: Feeds) -> None:
        self._services, self._feeds = services, feeds

    def rivals(self, ordered: Runner) -> Iterator[_Candidate]:
        """For each provider but the last: the plan in which it keeps only what it is faster at, and that without it."""
        members, runner = self._services.members, ordered
        providers = list(dict.fromkeys(member.base_name for member in members))
        reference = self._services.reference
        if len(providers) > 2 and reference and reference.provider is members[-1].provider:
            del providers[-1]  # It is slow to try, and beats no provider that is built for speed.
        for count, provider in enumerate(providers[:-1], 1):
            names = [member.name for member in members if member.base_name == provider]
            if not _uses(runner.plan, names):
                continue
            request = replace(runner.plan.request, settled=())
            if slower := self._slower_parts(runner, names):
                withheld = (*request.withheld, *(Withheld(name, _SLOWER, slower) for name in names))
                yield _Candidate(
                    f"{provider} only where it is faster", self._tried(replace(request, withheld=withheld))
                )
            left_out = tuple(Withheld(each.name, _SLOWER) for each in members if each.base_name in providers[:count])
            without = self._tried(replace(request, withheld=left_out))
            yield _Candidate(f"without {', '.join(providers[:count])}", without)
            if without is None:
                return
            runner = without

    def time(self, candidates: Sequence[_Candidate]) -> None:
        """The candidates take turns, so that a busy machine slows all alike."""
        began = time.perf_counter()
        for done in range(1, MAX_ROUNDS + 1):
            for each in candidates:
                assert each.runner
                time.sleep(_PAUSE)
                each.seconds.append(_least_seconds(partial(each.runner.run, self._feeds), 2))
            best = min(min(each.seconds) for each in candidates)
            candidates = [each for each in candidates if min(each.seconds) < HOPELESS * best]
            if len(candidates) < 2 or (done >= MIN_ROUNDS and time.perf_counter() > began + ROUND_SECONDS):
                break

    def _tried(self, request: PlanRequest, feeds: Feeds | None = None) -> Runner | None:
        """The request's plan after one run, in which kernels may still compile. None if it cannot run the model."""
        runner, warn = None, HeldWarnings()
        try:
            runner = Runner(self._services.compiler.compile(request, warn), self._services, warn)
            runner.run(self._feeds if feeds is None else feeds)
        except Terminated:
            raise
        except (Fail, InvalidArgument):
            if runner:
                self._services.compiler.discard(runner.plan)
            return None
        return runner

    def _slower_parts(self, runner: Runner, providers: Sequence[str]) -> tuple[str, ...]:
        """The nodes of these providers' partitions that the next providers run faster, unless that is all of them."""
        own = [each for each in runner.computes if each.member.name in providers]
        if len(own) < 2:
            return ()
        slower: list[Compute] = []

        def compare(step: Action, inputs: list[Any]) -> Sequence[Any]:
            if any(step is each for each in own) and isinstance(step, Compute):
                with steps_run_by(None):
                    slower.extend([step] if self._is_slower(runner.plan, step, inputs, providers[-1]) else [])
            return step.run(inputs)

        with steps_run_by(compare):
            runner.run(self._feeds)
        return tuple(name for each in slower for name in each.partition.node_names()) if len(slower) < len(own) else ()

    def _is_slower(self, plan: Plan, step: Compute, inputs: list[Any], after: str) -> bool:
        """Whether the providers after the named one beat the kernel, from arrays on the host to arrays there."""
        partition = step.partition
        devices = {name: partition.holder_of(name, step.member.device) for name in partition.inputs + partition.outputs}
        given = dict(zip(partition.inputs, inputs, strict=True))
        moving = [name for name in partition.inputs if name not in partition.baked and name not in plan.constants]
        arrays = {name: devices[name].download(given[name]) for name in moving}

        def there_and_back() -> None:
            moved = given | {name: devices[name].upload(array) for name, array in arrays.items()}
            for name, output in zip(partition.outputs, step.run(list(moved.values())), strict=True):
                devices[name].download(output)

        handover = Handover(after, _SLOWER, partition.node_names(), partition.outputs)
        rival = self._tried(replace(plan.request, handover=handover), arrays)
        if rival is None:
            return False
        self._services.compiler.discard(rival.plan)
        return _least_seconds(partial(rival.run, arrays), MIN_ROUNDS) < _least_seconds(there_and_back, MIN_ROUNDS)


def _uses(plan: Plan, providers: Sequence[str]) -> bool:
    in_bodies = (_uses(body, providers) for body in plan.bodies.values())
    return any(each.provider in providers for each in plan.partitions) or any(in_bodies)


def _least_seconds(run: Callable[[], object], count: int) -> float:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
