"""`explain()` as a page. With Chromium on the PATH, the tests look at what it draws."""

import html
import json
import os
import re
import shutil
import subprocess

import onnx
import pytest

from splice.cli import main
from support.models import graph, normal, session

NAME = '</script><img src=x onerror="document.title=1"><!--$data'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


def chain(nodes):
    lines = [f"v{i + 1} = {'Asinh' if i % 500 == 250 else 'Neg'}(v{i})" for i in range(nodes)]
    proto = onnx.load_from_string(graph("\n".join(lines), {"v0": normal(3)}, f"v{nodes}"))
    proto.graph.node[0].name = proto.graph.name = NAME
    return proto.SerializeToString()


def drawn(page, folder):
    (folder / "page.html").write_text(page)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [CHROMIUM, *flags.split(), f"--user-data-dir={folder / 'profile'}", (folder / "page.html").as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout.split("<script")[0]


def test_the_page_holds_the_graph_and_refers_to_nothing_outside(tmp_path):
    (tmp_path / "m.onnx").write_bytes(chain(300))
    assert main(["explain", str(tmp_path / "m.onnx"), "--html", str(tmp_path / "m.html")]) == 0
    page = (tmp_path / "m.html").read_text()
    data = json.loads(re.search('"application/json">(.*?)</script>', page)[1])
    (node,) = data["steps"][1]["nodes"]
    assert (node["reads"], node["writes"], node["declined"]) == (
        ["v250"],
        ["v251"],
        [["fused", "no kernel for Asinh"]],
    )
    assert (data["title"], data["types"]["v250"], data["steps"][0]["nodes"][0]["name"]) == ("m.onnx", "float[3]", NAME)
    assert not re.search("https?:|<img|<link", page)


def test_a_notebook_gets_the_page_in_a_sandbox():
    explanation = session(chain(2)).explain()
    frame = re.fullmatch(
        '<div><iframe sandbox="allow-scripts" [^>]*srcdoc="([^"]*)"></iframe></div>', explanation._repr_html_()
    )
    assert html.unescape(frame[1]) == explanation.to_html()


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed.")
@pytest.mark.parametrize(("nodes", "boxes", "text"), [(3, 6, "3 nodes"), (6000, 3, "6,000 nodes")])
def test_a_small_graph_is_drawn_open_and_a_large_one_folded(tmp_path, nodes, boxes, text):
    shown = drawn(session(chain(nodes), "numpy").explain().to_html(), tmp_path)
    assert (shown.count('role="button"'), "<img" in shown) == (boxes + 4 * (nodes > 40), False)
    assert text in shown
    assert f'<h1 id="title">{html.escape(NAME, quote=False)}</h1>' in shown
