import sys
from importlib import metadata

import pytest

import splice
from splice import errors
from splice.cli import main
from support.models import graph, normal, placement, session

MODEL = graph("a = Neg(x) y = Relu(a)", {"x": normal(2)})
PROVIDER = """import splice
table = splice.OpTable("{name}")
table.op("Relu")(lambda x: x.clip(0))
seen = []
@splice.hookimpl
def splice_providers():
    return [splice.ProviderSpec("{name}", {api}, lambda lanes=1, depth=1: seen.append((lanes, depth)) or table)]
"""
PLUGINS = {
    "acme": PROVIDER.format(name="acme", api=1),
    "aaa": PROVIDER.format(name="acme", api=1).replace("Relu", "Neg"),
    "thief": PROVIDER.format(name="numpy", api=1),
    "future": PROVIDER.format(name="future", api=99),
    "broken": "import no_such_module",
    "quitter": "raise SystemExit(3)",
    "forgetful": "def splice_providers(): return []",
    "lonely": """import splice
@splice.hookimpl
def splice_partition(graph, claims):
    return [splice.Partition("numpy", claim.nodes) for claim in claims[-1].claim(graph.nodes)]""",
}


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    for name, source in PLUGINS.items():
        (tmp_path / f"plugin_{name}.py").write_text(source)
    points = [metadata.EntryPoint(name, f"plugin_{name}", "splice") for name in PLUGINS]
    monkeypatch.setattr(metadata, "entry_points", lambda group: points)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield
    for name in PLUGINS:
        sys.modules.pop(f"plugin_{name}", None)


def imported():
    return [name for name in PLUGINS if f"plugin_{name}" in sys.modules]


def configured(tmp_path, text, *providers, encoding="utf-8"):
    (path := tmp_path / "mine.toml").write_bytes(text.encode(encoding))
    return session(MODEL, *providers, plugins_file=path)


def test_a_session_imports_only_the_plugins_that_it_names(tmp_path):
    (tmp_path / "plugins.toml").write_text('version = 1\norder = ["acme"]')
    assert (session(MODEL).get_providers(), imported()) == (["fused", "numpy"], [])
    assert (placement(session(MODEL, "acme")), imported()) == ([("numpy", ["Neg"]), ("acme", ["Relu"])], ["acme"])


def test_each_bad_plugin_is_listed_with_its_reason(capsys):
    assert main(["providers"]) == 0
    rows = {(row.split()[0], row.split()[2]): row for row in capsys.readouterr().out.splitlines()}
    for name, origin, status in [
        ("numpy", "built", f"{splice.__version__}  "),
        ("acme", "plugin_acme", " available"),
        ("acme", "plugin_aaa", "name is taken"),
        ("numpy", "plugin_thief", "name is taken"),
        ("future", "plugin_future", "contract version 99"),
        ("broken", "plugin_broken", "No module named 'no_such_module'"),
        ("quitter", "plugin_quitter", "SystemExit"),
        ("forgetful", "plugin_forgetful", "@splice.hookimpl"),
        ("lonely", "plugin_lonely", "a partitioner"),
    ]:
        assert status in rows[name, origin]


def test_the_file_sets_order_and_options_and_a_request_overrides_them(tmp_path, monkeypatch):
    text = 'version = 1\n[[provider]]\nname = "acme"\noptions = { lanes = 8, depth = 2 }'
    assert configured(tmp_path, text).get_providers() == ["acme", "fused", "numpy"]
    monkeypatch.setenv("SPLICE_PLUGINS", str(tmp_path / "mine.toml"))
    session(MODEL, ("acme", {"depth": 3}))
    assert sys.modules["plugin_acme"].seen == [(8, 2), (8, 3)]


def test_a_disabled_provider_is_left_out_and_cannot_be_asked_for(tmp_path):
    text = 'version = 1\n[[provider]]\nname = "fused"\nenabled = false'
    assert configured(tmp_path, text).get_providers() == ["numpy"]
    with pytest.raises(errors.PluginError, match=r"disabled in .*mine\.toml"):
        configured(tmp_path, text, "fused")


FIRST_RELEASE = """version = 1
partitioner = "splice_partitioner"

[[provider]]
name = "fused"
module = "splice_fused"

[[provider]]
name = "numpy"
module = "splice_numpy"
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_of_format_1_opens_however_it_was_saved(tmp_path, encoding, newline):
    opened = configured(tmp_path, FIRST_RELEASE.replace("\n", newline), encoding=encoding)
    assert opened.get_providers() == ["fused", "numpy"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 1\nordre = []", "unknown key 'ordre'. Did you mean 'order'"),
        ('version = 1\n[[provider]]\nname = "acme"\nenable = false', "'enable'. Did you mean 'enabled'"),
        ('version = 1\norder = ["fuzed"]', "'fuzed', which does not exist. Did you mean 'fused'"),
        ('version = 1\n[[provider]]\nname = "acme"\noptions = { lane = 1 }', "Did you mean 'lanes'"),
        ('version = 1\n[[provider]]\nname = "acne"\nmodule = "plugin_acme"', "Did you mean 'acme'"),
        ('version = 1\n[[provider]]\nname = "acme"\nenabled = "false"', "must be true or false"),
        ('version = 1\n[provider]\nname = "acme"', r"written \[\[provider\]\]"),
        ('version = 1\npartitioner = "lonly"', "Did you mean 'lonely'"),
        ('version = 1\npartitioner = "acme"', "no function splice_partition"),
        ("version = 2\nnew = 1", "Upgrade Splice"),
        ("", "Start it with `version = 1`"),
        ("version 1", "cannot be read as TOML"),
        ("# One\nversion =\N{NO-BREAK SPACE}1", r"That line is 'version =\\xa01'"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    with pytest.raises(errors.SpliceError, match=message):
        configured(tmp_path, text)


def test_a_partitioner_serves_only_where_it_is_named(tmp_path):
    apart = [("numpy", ["Neg"]), ("numpy", ["Relu"])]
    assert placement(session(MODEL, partitioner="lonely")) == apart
    assert placement(configured(tmp_path, 'version = 1\npartitioner = "plugin_lonely"')) == apart
    assert placement(session(MODEL)) == [("fused", ["Neg", "Relu"])]
