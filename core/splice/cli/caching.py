"""`splice compile` fills a cache ahead of time, and `splice cache` lists or clears one."""

from __future__ import annotations

import contextlib
import inspect
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from splice.cache import folder
from splice.cache.entry import SUFFIX, read_entry
from splice.cache.keys import TARGET
from splice.cache.packs import Damaged
from splice.cli.feeds import chosen_feeds
from splice.errors import InvalidArgument, SpliceError
from splice.options import Request, SessionOptions, check_options, read_requests
from splice.plugins.start import resolve
from splice.session.model import Model
from splice.session.opening import Opened, open_model, registry_of
from splice.system.wording import listed, size_text, table_text


def compile_model(arguments: Namespace) -> None:
    root = _root(arguments.cache)
    options = SessionOptions(cache_dir=root)
    check_options(options)
    requests = _with_target(read_requests(arguments.provider), arguments.target, options)
    opened = open_model(lambda: Model.read(arguments.model, options), options, requests, {}, [], portable=True)
    closing, shelf = opened.planner.closing, opened.planner.shelf
    try:
        names = [member.name for member in opened.lineup.members]
        if shelf is None or closing.writer is None:
            raise InvalidArgument(f"Nothing can be stored for the providers {listed(names)}. Choose others.")
        _run_once(opened, arguments)
        try:
            closing.writer.finish()
        except OSError as error:
            raise InvalidArgument(f"{root} cannot be written: {error.strerror}. Choose another place.") from None
        if not shelf.has_entry():
            raise InvalidArgument(f"Nothing was stored: none of the providers {listed(names)} has saved a kernel.")
        print(f"Stored {arguments.model} in {root}. Name that folder as cache_dir or {folder.DIR_VARIABLE}.")
        if lacking := [name for name in names if name not in shelf.keys.saving]:
            print(f"{listed(lacking)} cannot save kernels, so each start will load the compiler.", file=sys.stderr)
    finally:
        closing()


def _with_target(requests: list[Request], target: str | None, options: SessionOptions) -> list[Request]:
    """The requests, with the target for each provider that has an option for one."""
    if target is None:
        return requests
    registry = registry_of(options)
    requests = requests or [(name, {}) for name in registry.config.order]
    takes = [TARGET in inspect.signature(resolve(registry, each)[0].create).parameters for each in requests]
    if not any(takes):
        raise InvalidArgument("None of the providers has the option target. Leave --target out.")
    return [(name, {**own, TARGET: target} if it else own) for (name, own), it in zip(requests, takes, strict=True)]


def _run_once(opened: Opened, arguments: Namespace) -> None:
    """Have the kernels compile what a first run would. Feeds that nobody asked for may well not fit the model."""
    try:
        opened.engine.run(None, chosen_feeds(arguments, opened.engine.inputs))
    except SpliceError as error:
        if arguments.input or arguments.dim:
            raise
        advice = "Give --dim or --input, or the first run may still compile."
        print(f"The model did not run on made-up feeds. {advice} ({error})", file=sys.stderr)


def manage(arguments: Namespace) -> None:
    root = _root(arguments.cache)
    found = sorted(folder.files(root, folder.PLANS, folder.COMPILED, folder.CODE), reverse=True)
    total = size_text(sum(each.size for each in found))
    if arguments.action == "clear":
        for each in found:
            try:
                each.path.unlink(missing_ok=True)
            except OSError as error:
                raise InvalidArgument(f"{each.path} cannot be removed: {error.strerror}.") from None
        print(f"Removed {total} from {root}.")
        return
    if rows := list(_rows(found)):
        print(table_text([("LAST USED", "SIZE", "PLANS", "PROVIDERS", "MODEL"), *rows]))
    print(f"{root} holds {total}. The limit is {size_text(folder.size_limit())}.")


def _rows(found: list[folder.CacheFile]) -> Iterator[tuple[str, ...]]:
    sizes = {each.path.name: each.size for each in found}
    for each in found:
        if each.path.suffix == SUFFIX:
            with contextlib.suppress(OSError, Damaged):
                entry = read_entry(each.path)
                size = each.size + sum(sizes.get(pack, 0) for pack in entry.packs())
                used = time.strftime("%Y-%m-%d %H:%M", time.localtime(each.used))
                when = "(compiled ahead)" if each.path.parent.name == folder.COMPILED else used
                name = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in entry.model) or "(bytes)"
                yield when, size_text(size), str(len(entry.records)), ", ".join(entry.providers), name


def _root(chosen: str | None) -> Path:
    if (root := folder.cache_dir(chosen)) is None:
        raise InvalidArgument("The cache is turned off. Name a folder with --cache.")
    return root
