"""Ray starts only within `offline`, where there is no network to reach."""

import re
from pathlib import Path

import pytest

from splice.batch.cluster import _gpus, share_out, without_gpus
from splice.errors import ProviderUnavailable
from splice.options import SessionOptions
from support.batch import assert_scored, offline, write_inputs

ROWS = 900

# A provider by module path. It notes each worker and its threads, and ends the process that `victim` names, once.
# A row of 13 ids ends every process that scores it.
SPY = """
import os, pathlib, numpy as np, splice
table, folder, calls = splice.OpTable("spy"), pathlib.Path(__file__).parent, []

def check(node, ctx):
    (folder / f"worker-{os.getpid()}").write_text(str(ctx.threads))

@table.op("Tanh", check=check)
def tanh(x):
    calls.append(None)
    if x.shape[1] == 13:
        os.kill(os.getpid(), 9)
    if len(calls) > 40 and list(folder.glob("out/*.parquet")) and (folder / "victim").exists():
        try:
            victim = (folder / "victim").rename(folder / "killed").read_text()
        except FileNotFoundError:
            return np.tanh(x)
        os.kill(int(victim or os.getpid()), 9)
    return np.tanh(x)

@splice.hookimpl
def splice_providers():
    return [table.spec()]
"""
PLUGINS = 'version = 1\n[[provider]]\nname = "spy"\nmodule = "spy"\n'
COMMAND = """
import os, sys, splice.batch.attempts, splice.batch.survey, splice.cli
splice.batch.survey.PART_ROWS = 30
if "deadly" in sys.argv:
    splice.batch.attempts.RETRIES = 0
if "--die" in sys.argv:
    open("victim", "w").write(str(os.getpid()))
sys.exit(splice.cli.main(["batch", *(each for each in sys.argv[1:] if each != "--die")]))
"""


@pytest.fixture
def folder(tmp_path):
    write_inputs(tmp_path, ROWS)
    for name, text in (("spy.py", SPY), ("plugins.toml", PLUGINS), ("command.py", COMMAND)):
        (tmp_path / name).write_text(text)
    return tmp_path


def test_two_nodes_that_lack_the_models_folder_and_lose_a_worker_and_the_command(folder):
    script = """
        import os, pathlib, shutil, subprocess, sys, onnx, pyarrow as pa, pyarrow.parquet as pq
        from ray.cluster_utils import Cluster
        from splice.batch.launch import loopback_only

        with loopback_only():
            small = {"num_cpus": 1, "object_store_memory": 200 << 20}
            cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
            cluster.add_node(**small)
        os.mkdir("source"), os.mkdir("private")
        onnx.save(onnx.load("m.onnx"), "source/m.onnx", save_as_external_data=True)
        shutil.move("plugins.toml", "source")

        def command(arguments):
            # Only the command sees what is in `private`.
            line = f"mount --bind source private && exec {sys.executable} command.py private/m.onnx {arguments}"
            done = subprocess.run(
                ["unshare", "--mount", "sh", "-c", f"{line} --keep id --ray {cluster.address}"],
                env=os.environ | {"SPLICE_PLUGINS": "private/plugins.toml"}, capture_output=True, text=True,
            )
            print(done.returncode, (done.stderr if done.returncode else done.stdout).strip().splitlines()[-1:])
            print(done.stderr, file=sys.stderr)

        command("in out --die")
        pathlib.Path("victim").write_text("")
        command("in out")
        pq.write_table(pa.table({"id": range(99), "ids": [[1]] * 98 + [[50]]}), "bad.parquet")
        command("bad.parquet bad")
        pq.write_table(pa.table({"id": range(9), "ids": [[1]] * 8 + [[1] * 13]}), "deadly.parquet")
        command("deadly.parquet deadly --workers 1")
        print("victim:", os.path.exists("victim"))
    """
    killed, resumed, bad, deadly, victim = offline(script, folder).splitlines()[-5:]
    assert killed.startswith("-9") and victim == "victim: False"
    assert re.match(r"0 \['Scored \d+ rows .*; \d+ were done before", resumed)
    assert re.match(r"1 .*bad\.parquet, row 98 ", bad)
    assert re.match(r"1 .*died 1 times while scoring .*deadly\.parquet, rows \d to 8 ", deadly)
    assert_scored(folder / "out", ROWS)
    assert [each.read_text() for each in folder.glob("worker-*")].count("1") >= 5


def test_a_local_ray_stays_on_loopback_and_asks_nobody(folder):
    (folder / "sitecustomize.py").write_text(
        """if True:
        import os, sys
        def note(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
                with open(os.path.join(os.path.dirname(__file__), "contacts"), "a") as file:
                    print(arguments[0] if event.endswith("info") else arguments[1], file=file)
        sys.addaudithook(note)
        """
    )
    script = """
        import threading, time, ray, splice.batch, splice.errors
        listening = set()
        def watch():
            while not time.sleep(0.2):
                rows = [line.split() for kind in ("tcp", "tcp6") for line in open(f"/proc/net/{kind}")]
                listening.update(row[1].partition(":")[0] for row in rows if row[3] == "0A")
        threading.Thread(target=watch, daemon=True).start()
        splice.batch.score("m.onnx", "in", "out", keep=["id"], ray="local", workers=2)
        assert not ray.is_initialized()
        try:
            splice.batch.score("m.onnx", "in", "other", ray="127.0.0.1:1")
        except splice.errors.InvalidArgument as error:
            print("cannot be joined" in str(error), *listening)
    """
    refused, *listening = offline(script, folder).splitlines()[-1].split()
    assert refused == "True"
    assert listening and set(listening) <= {"0100007F", "0000000000000000FFFF00000100007F", f"{1:026}000000"}
    contacts = set((folder / "contacts").read_text().splitlines())
    assert contacts and not {each for each in contacts if not re.search(r"127\.0\.0\.1|localhost|::1|^/", each)}
    assert_scored(folder / "out", ROWS)


def test_the_manuals_code_for_map_batches(folder):
    code = re.search(r"```python\n(class Embed.*?)```", (Path(__file__).parents[2] / "docs/batch.md").read_text(), re.S)
    setup = """
import numpy as np, ray, splice
from splice.batch.launch import connected
with connected("local"):
    session = splice.InferenceSession("m.onnx", splice.SessionOptions(intra_op_num_threads=1))
    rows = ray.data.from_numpy(np.ones((5, 3), np.int64)).rename_columns({"data": "ids"})
"""
    body = "".join(f"    {line}\n" for line in [*code[1].splitlines(), "print(len(embeddings.take_all()))"])
    assert offline(setup + body, folder).splitlines()[-1] == "5"


@pytest.mark.parametrize(
    ("cpus", "gpus", "workers", "threads", "want"),
    [
        ([16, 16], 0, None, 0, (8, 4)),
        ([6, 0], 0, None, 0, (2, 3)),
        ([1, 1], 0, None, 0, (2, 1)),
        ([16, 16], 0, None, 8, (4, 8)),
        ([8, 8], 0, 3, 0, (3, 4)),
        ([2], 0, 5, 0, (2, 1)),
        ([8, 32], 1, None, 0, (2, 4)),
    ],
)
def test_workers_and_their_threads_fit_the_nodes(cpus, gpus, workers, threads, want):
    nodes = [{"CPU": count, "GPU": 2 if i == 0 else 0} for i, count in enumerate(cpus)]
    assert share_out(nodes, gpus, workers, threads) == want


def test_a_gpu_is_requested_when_a_provider_needs_one():
    requests = [("torch", {"device": "cuda"}), ("CUDAExecutionProvider", {"device_id": 1}), ("torch", {})]
    assert [count for _, count in _gpus(SessionOptions(), requests)] == [1, 2, 0]
    assert without_gpus(SessionOptions(), requests) == requests[2:]
    with pytest.raises(ProviderUnavailable, match="1 GPU, and no node"):
        share_out([{"CPU": 8}], 1, None, 0)
