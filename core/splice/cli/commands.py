"""What each command does. One that returns False has failed, and has said why."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from splice.cli import inputs, outputs, scaffold
from splice.cli.feeds import chosen_feeds, with_sizes
from splice.cli.profile import measure, remarks, save_trace, table
from splice.cli.samples import sample_feeds
from splice.contract import PRECISIONS
from splice.errors import InvalidArgument
from splice.options import SessionOptions
from splice.session import InferenceSession
from splice.system.files import atomic_write
from splice.system.wording import shape_text

if TYPE_CHECKING:
    from splice.report.explanation import Explanation


def _feeds(arguments: Namespace, session: InferenceSession) -> dict[str, Any]:
    return chosen_feeds(arguments, session._open().engine.inputs)


def _session(arguments: Namespace, **options: Any) -> InferenceSession:
    settings = SessionOptions(placement=arguments.placement, **options)
    return InferenceSession(arguments.model, settings, arguments.provider)


def run(arguments: Namespace) -> None:
    with _session(arguments) as session:
        if arguments.input or arguments.dim:
            feeds = _feeds(arguments, session)
        else:  # Nothing is made up unasked.
            feeds = inputs.read_feeds([], session._open().engine.inputs)
        values = session.run(None, feeds)
        results = {output.name: value for output, value in zip(session.get_outputs(), values, strict=True)}
        if arguments.output:
            outputs.save(results, arguments.output)
        for name, value in results.items():  # Closing stores the plan, which the answer does not wait for.
            print(*outputs.describe(name, value, arguments.top), sep="\n", flush=True)


def explain(arguments: Namespace) -> None:
    with _session(arguments, log_severity_level=3) as session:  # The explanation holds the warnings.
        explanation = _explanation(arguments, session)
    if arguments.html:
        with atomic_write(arguments.html) as file:
            file.write(explanation.to_html().encode())
    if arguments.json:
        print(json.dumps(explanation.to_dict(), indent=2))
    else:
        print(f"Wrote {arguments.html}" if arguments.html else explanation)


def _explanation(arguments: Namespace, session: InferenceSession) -> Explanation:
    """The model is run if there are feeds, if the page is to have times, or if the placement waits for a run."""
    if arguments.input:
        return session.explain(_feeds(arguments, session))
    if arguments.dim:
        ports = session._open().engine.inputs
        sized = with_sizes(ports, arguments.dim)
        session.resize({name: port.shape for name, port in sized.items() if port.shape and port != ports[name]})
    engine = session._open().engine
    if arguments.html or engine.awaits_measuring or engine.plan.request.outline:
        try:
            feeds = sample_feeds(engine.inputs)
            if arguments.html or arguments.placement == "measured":
                return session.explain(feeds)
            engine.for_feeds(feeds)
        except InvalidArgument as error:
            print(f"The model did not run on made-up feeds. Give --input. ({error})", file=sys.stderr)
    return session.explain()


def _timed_session(arguments: Namespace) -> InferenceSession:
    return _session(arguments, intra_op_num_threads=arguments.threads)


def bench(arguments: Namespace) -> None:
    from splice.cli.bench import Run, open_peer, race

    with _timed_session(arguments) as session:
        feeds = _feeds(arguments, session)
        engines: dict[str, Run] = {"splice": partial(session.run, None)}
        engines |= {name: open_peer(name, arguments.model, arguments.threads) for name in arguments.against}
        shapes = ", ".join(f"{name} {shape_text(feed.shape)}" for name, feed in islice(feeds.items(), 4))
        more = " and more" if len(feeds) > 4 else ""
        print(f"{arguments.threads} thread(s); {shapes}{more}")
        print(*race(engines, feeds, arguments.seconds), sep="\n")


def profile(arguments: Namespace) -> None:
    with _timed_session(arguments) as session:
        records = measure(session, _feeds(arguments, session), arguments.runs)
        print(*table(records, arguments.top), *remarks(session, records), sep="\n")
    if arguments.trace:
        save_trace(records, arguments.trace)


def train(arguments: Namespace) -> None:
    from splice.cli.train import train

    train(arguments)


def batch(arguments: Namespace) -> None:
    from splice.batch import score

    columns = dict(arguments.column)
    if len(columns) < len(arguments.column):
        raise InvalidArgument("--column names an input twice. Give each input one column.")
    settings = {name: getattr(arguments, name) for name in ("batch_size", "keep", "ray", "workers")}
    paths = arguments.model, arguments.input, arguments.output
    print(score(*paths, providers=arguments.provider, columns=columns, progress=True, **settings))


def new_provider(arguments: Namespace) -> None:
    scaffold.write_package(arguments.name, arguments.folder)


def conform(arguments: Namespace) -> bool:
    from splice import testing

    name, options = arguments.name
    settings = {key: getattr(arguments, key) for key in ("operators", "cases", "failures", "timeout")}
    report = testing.conform(name, options=options, **settings)
    print(report)
    if arguments.json:
        with atomic_write(arguments.json) as file:
            file.write(json.dumps(report.to_dict(), indent=2).encode())
    return report.passed


def compare(arguments: Namespace) -> bool:
    from splice.cli.compare import Comparison, report
    from splice.model.source import permitted_precision
    from splice.testing.reference import reference_session

    with (
        InferenceSession(arguments.model, SessionOptions(log_severity_level=3), arguments.provider) as subject,
        reference_session(arguments.model) as reference,
    ):
        declared = [member.precision for member in subject._open().lineup.members if member.precision]
        if permitted := permitted_precision(subject._open().source):
            declared.append(permitted)
        lowered = max(declared, key=PRECISIONS.index, default=None)
        if lowered and any(each.op_type == "QuantizeLinear" for each in reference._open().inner_tensors().values()):
            lowered = "int8"  # The least rounding error before such a node can become a whole step.
        comparison = Comparison(subject, reference, _feeds(arguments, subject), arguments.tolerance, lowered)
        return report(comparison, subject.get_providers()[0])
