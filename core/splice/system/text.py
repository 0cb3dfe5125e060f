"""Bytes as text."""

import json


def encoding_of(data: bytes) -> str:
    """The form of Unicode in which a file that starts so is written: UTF-8, unless its first bytes show another."""
    return json.detect_encoding(data)
