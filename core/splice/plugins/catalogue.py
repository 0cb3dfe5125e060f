"""A registry, as the translation of onnxruntime's names for providers asks it."""

from __future__ import annotations

from typing import Any, NamedTuple

from splice.errors import ProviderUnavailable
from splice.plugins.registry import Registry
from splice.plugins.start import resolve, start


class Catalogue(NamedTuple):
    registry: Registry

    def on_cpu(self) -> list[str]:
        config = self.registry.config
        return [name for name in dict.fromkeys([*config.on_cpu, config.fallback]) if self.registry.is_enabled(name)]

    def find(self, name: str) -> str:
        return self.registry.find(name).name

    def try_device(self, kind: str, options: dict[str, Any]) -> str:
        spec = self.registry.opener(kind)
        if spec is None:
            raise ProviderUnavailable(f"No provider that {self.registry.config.path} enables opens {kind} devices.")
        start(*resolve(self.registry, (spec.name, options))).close()
        return spec.name
