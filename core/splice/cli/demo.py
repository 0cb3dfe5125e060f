"""`splice demo`: read a few digits with a bundled model, show its placement, and time two providers."""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import splice
from splice.plugins.config import built_in

FOLDER = Path(__file__).parent / "digits"
_SHADES = " .:*#@"
_BATCH = 256


def show(_: argparse.Namespace) -> None:
    images = np.loadtxt(FOLDER / "drawn.txt", np.float32).reshape(-1, 1, 8, 8) / 16
    print("A small CNN, trained on the UCI optical digits (E. Alpaydin and C. Kaynak, CC BY 4.0), reads:\n")
    with splice.InferenceSession(FOLDER / "digits.onnx") as session:
        digits, chances = session.run(["digit", "probabilities"], {"image": images})
        for first in range(0, len(images), 5):
            for line in images[first : first + 5, 0].swapaxes(0, 1):
                print("".join(_SHADES[round(pixel * (len(_SHADES) - 1))] * 2 for pixel in line.flat).rstrip())
            print("".join(f"{digits[i]} ({chances[i].max():.0%})".center(16) for i in range(first, first + 5)), "\n")
        print(session.explain())

    print(f"\nTime for {_BATCH} digits, with each provider first in line")
    feeds = {"image": np.resize(images, (_BATCH, 1, 8, 8))}
    for provider in built_in().order:
        with splice.InferenceSession(FOLDER / "digits.onnx", providers=[provider]) as session:
            print(f"  {provider}  {statistics.median(_seconds(session, feeds) for _ in range(15)) * 1e3:7.2f} ms")


def _seconds(session: splice.InferenceSession, feeds: dict[str, Any]) -> float:
    start = time.perf_counter()
    session.run(None, feeds)
    return time.perf_counter() - start
