"""The parts of `InferenceSession`, `IOBinding` and `OrtValue` that are there only because onnxruntime has them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, Self, TypeVar, cast

from splice.errors import InvalidArgument
from splice.ort.terms.devices import OrtDevice, place_of

Method = TypeVar("Method", bound=Callable[..., Any])

_IGNORED_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
PUBLISHED = frozenset({"_providers", "_provider_options", "_inputs_meta", "_outputs_meta", "_model_bytes"})
"""Private attributes of onnxruntime's session that programs read all the same."""


class NativeSession:
    """A session with the order of arguments of onnxruntime's native one, which programs reach as `_sess`."""

    def __init__(self, session: Any) -> None:
        self._session = session

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._session, name)

    def run_with_ort_values(self, feeds: Mapping[str, Any], output_names: Sequence[str], run_options: Any) -> Any:
        return self._session.run_with_ort_values(output_names, feeds, run_options)


class _Native:
    """Gives `_sess` anew each time, so that no cycle keeps a session alive. A program may set its own instead."""

    def __get__(self, session: Any, owner: type) -> NativeSession:
        return NativeSession(session)


class SessionExtras:
    _sess = _Native()

    def run_with_ortvaluevector(
        self: Any,
        run_options: Any,
        feed_names: Sequence[str],
        feeds: Sequence[Any],
        fetch_names: Sequence[str],
        fetches: list[Any],
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        """Run on OrtValues. An empty `fetches` gets the results, on `fetch_devices`; a filled one is written into."""
        if not isinstance(fetches, list):
            raise InvalidArgument(f"fetches must be an OrtValueVector, but got {type(fetches).__name__}.")
        if not len(fetch_names):
            raise InvalidArgument("fetch_names is empty. Name at least one output.")
        binding = self.io_binding()
        for name, feed in _paired(feed_names, feeds, "feeds"):
            binding.bind_cpu_input(name, feed)
        if fetches:
            for name, target in _paired(fetch_names, fetches, "fetches"):
                binding.bind_ortvalue_output(name, target)
        else:
            for name, device in _paired(fetch_names, fetch_devices or ["cpu"] * len(fetch_names), "fetch_devices"):
                binding.bind_output(name, device)
        self.run_with_iobinding(binding, run_options)
        fetches[:] = binding.get_outputs()

    def get_input_epdevices(self: Any) -> list[None]:
        """None for each input. Providers are chosen by name, so none comes with an `OrtEpDevice`."""
        return [None] * len(self.get_inputs())

    def disable_fallback(self) -> None:
        """Does nothing. onnxruntime changes providers after one has failed, and Splice never does."""

    def enable_fallback(self) -> None:
        """Does nothing, like `disable_fallback`."""


class BindingExtras:
    def get_outputs_as_ortvaluevector(self: Any) -> list[Any]:
        """The same as `get_outputs`."""
        return self.get_outputs()

    @property
    def _iobinding(self) -> Self:
        """The binding itself. Programs reach through onnxruntime's wrapper by this name."""
        return self


class ValueExtras:
    def to_dlpack(self: Any) -> Any:
        """The tensor as a DLPack capsule, which shares its memory."""
        return self.__dlpack__()

    def _get_c_value(self) -> Self:
        return self

    @property
    def _ortvalue(self) -> Self:
        """The value itself. Programs reach through onnxruntime's wrapper by this name."""
        return self


def taking_an_ort_device(bind: Method) -> Method:
    """Let one OrtDevice stand for the two arguments after the name, as in onnxruntime's native binding."""

    @wraps(bind)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        match arguments:
            case [name, OrtDevice() as device, *rest]:
                return bind(self, name, *place_of(device), *rest, **keywords)
        return bind(self, *arguments, **keywords)

    return cast(Method, method)


def _paired(names: Sequence[str], items: Sequence[Any], argument: str) -> Iterable[tuple[str, Any]]:
    if len(names) != len(items) or len(set(names)) != len(names):
        raise InvalidArgument(
            f"{argument} has {len(items)} items for the names {list(names)}. Give one for each, once."
        )
    return zip(names, items, strict=True)


def publish(session: Any) -> None:
    """Set the attributes in `PUBLISHED`, but for the model's bytes, which are made on demand."""
    session._providers = session.get_providers()
    session._provider_options = session.get_provider_options()
    session._inputs_meta = session.get_inputs()
    session._outputs_meta = session.get_outputs()


def ignore_keywords(names: Iterable[str]) -> None:
    """Warn of each keyword that onnxruntime does not know either."""
    for name in sorted(set(names) - _IGNORED_KEYWORDS):
        warnings.warn(f"InferenceSession has no argument {name!r}. Like onnxruntime, it ignores it.", stacklevel=3)
