"""An explanation as one page that needs no network. Names reach it as JSON, and its script only sets them as text."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from string import Template
from typing import Any


def render(data: dict[str, Any]) -> str:
    script = _text("layout.js") + _text("page.js")
    return Template(_text("page.html")).substitute(
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=_text("page.css"),
    )


def _text(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")
