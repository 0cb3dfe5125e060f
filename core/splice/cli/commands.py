"""What each command does. One that returns False has failed, and has said why."""

from __future__ import annotations

import json
from argparse import Namespace
from functools import partial
from itertools import islice
from typing import Any

from splice.cli import inputs, outputs, scaffold
from splice.cli.feeds import chosen_feeds
from splice.cli.profile import measure, remarks, save_trace, table
from splice.errors import InvalidArgument
from splice.options import SessionOptions
from splice.session import InferenceSession
from splice.system.files import atomic_write
from splice.system.wording import shape_text


def _feeds(arguments: Namespace, session: InferenceSession) -> dict[str, Any]:
    return chosen_feeds(arguments, session._open().engine.inputs)


def run(arguments: Namespace) -> None:
    with InferenceSession(arguments.model, providers=arguments.provider) as session:
        values = session.run(None, inputs.read_feeds(arguments.input, session._open().engine.inputs))
        results = {output.name: value for output, value in zip(session.get_outputs(), values, strict=True)}
        if arguments.output:
            outputs.save(results, arguments.output)
        for name, value in results.items():  # Closing stores the plan, which the answer does not wait for.
            print(*outputs.describe(name, value, arguments.top), sep="\n", flush=True)


def explain(arguments: Namespace) -> None:
    options = SessionOptions(log_severity_level=3)  # The explanation holds the warnings.
    with InferenceSession(arguments.model, options, arguments.provider) as session:
        explanation = session.explain()
    if arguments.html:
        with atomic_write(arguments.html) as file:
            file.write(explanation.to_html().encode())
    if arguments.json:
        print(json.dumps(explanation.to_dict(), indent=2))
    else:
        print(f"Wrote {arguments.html}" if arguments.html else explanation)


def _timed_session(arguments: Namespace) -> InferenceSession:
    return InferenceSession(arguments.model, SessionOptions(intra_op_num_threads=arguments.threads), arguments.provider)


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
    from splice.testing.reference import reference_session

    with (
        InferenceSession(arguments.model, SessionOptions(log_severity_level=3), arguments.provider) as subject,
        reference_session(arguments.model) as reference,
    ):
        asked = subject._open().lineup.members[0].options.get("precision")
        lowered = asked if asked in ("float16", "bfloat16") else None
        comparison = Comparison(subject, reference, _feeds(arguments, subject), arguments.tolerance, lowered)
        return report(comparison, subject.get_providers()[0])
