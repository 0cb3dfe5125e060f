"""Draw docs/performance.svg from the first table of docs/performance.md."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ?([^|]*) \| ([12]) \|[^|]*\|[^|]*\|[^|]*\| ([\d.]+) \| ([\d.]*) ?\|$", re.MULTILINE)
COLOURS = {"onnxruntime": "#1f6fb2", "OpenVINO": "#d9822b"}
# In pixels.
X_OF_ONE, PER_DOUBLING = 350, 170
TOP, LINE = 64, 24


def x_of(ratio: float) -> float:
    return round(X_OF_ONE + PER_DOUBLING * math.log2(ratio), 1)


def dot(x: float, y: float, colour: str, threads: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="4" stroke="{colour}" fill="{colour if threads == "1" else "white"}"/>'


def shapes(rows: list[tuple[str, ...]]) -> Iterator[str]:
    bottom = TOP + LINE * len(rows) // 2
    font = 'font-family="sans-serif" font-size="13"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="820" height="{bottom + 30}" {font}>'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield '<text x="10" y="20" font-weight="bold">Splice\'s speed over each peer\'s</text>'
    for i, (peer, threads) in enumerate((peer, threads) for peer in COLOURS for threads in "12"):
        yield dot(16 + 190 * i, 40, COLOURS[peer], threads)
        noun = "thread" if threads == "1" else "threads"
        yield f'<text x="{26 + 190 * i}" y="44">{peer}, {threads} {noun}</text>'
    for ratio in (0.8, 1, 1.25, 1.5, 2, 3, 4, 6):
        yield f'<path d="M{x_of(ratio)} {TOP - 8}V{bottom}" stroke="{"black" if ratio == 1 else "#ddd"}"/>'
        yield f'<text x="{x_of(ratio)}" y="{bottom + 18}" text-anchor="middle">{ratio}x</text>'
    for i, (model, threads, *ratios) in enumerate(rows):
        y = TOP + LINE * (i // 2) + 8
        if model.strip():
            yield f'<text x="10" y="{y + 4}">{escape(model)}</text>'
        for colour, ratio in zip(COLOURS.values(), ratios, strict=True):
            if ratio:
                yield dot(x_of(float(ratio)), y + (-4 if threads == "1" else 4), colour, threads)
    yield "</svg>\n"


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text("\n".join(shapes(ROW.findall((DOCS / "performance.md").read_text()))))
