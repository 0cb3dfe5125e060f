"""Run the demo and some of the tests on ARM64, on Windows, and with the oldest dependencies that Splice declares.

    python scripts/ports.py [arm64] [windows] [floors] [--folder DIR] [--tests ARGUMENT...]

It runs on x86-64 Debian, and needs uv. ARM64 also needs qemu-user, and Windows needs wine and micromamba. Each port
installs a wheel of the working tree. Emulators show whether answers are right; they show neither speed nor the faults
of a weaker memory order.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")
TEST_TOOLS = ("gevent", "hypothesis", "onnxruntime", "pytest", "pytest-xdist")
KERNELS = (
    "attention",
    "bfloat16",
    "blocks",
    "convolution",
    "decoding",
    "elementwise",
    "layers",
    "products",
    "quantised",
    "rows",
)
KERNEL_TESTS = tuple(f"tests/providers/fused/test_{name}.py" for name in KERNELS)
WIDER_TESTS = ("tests/providers/fused", "tests/cli", "tests/system")
SPLICE = ("-c", "import sys, splice.cli; sys.exit(splice.cli.main())")
STEP_SECONDS = 3 * 3600
NEOVERSE_V1 = """\
Features : fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp i8mm bf16
CPU implementer : 0x41
CPU architecture: 8
CPU variant : 0x4
CPU part : 0xd40
CPU revision : 1
"""


@dataclass(frozen=True)
class Port:
    """A Python, and what to install and test in it."""

    python: Sequence[str | Path]
    """The command that starts it."""
    platform: str
    """As uv names it."""
    tests: Sequence[str]
    at_floors: bool = False
    extras: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)

    def search_path(self, *folders: Path) -> str:
        """Those folders as its PYTHONPATH. Wine has this machine's files on the drive Z."""
        if "windows" in self.platform:
            return ";".join(f"Z:{folder}" for folder in folders)
        return ":".join(map(str, folders))


def arm64(folder: Path) -> Port:
    """Debian's Python for ARM64, unpacked into a folder and run by qemu."""
    root, apt = folder / "root", folder / "apt"
    python = root / "usr/bin/python"
    if not python.exists():
        for each in ("lists", "archives"):
            (apt / each / "partial").mkdir(parents=True, exist_ok=True)
        (apt / "status").touch()
        settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::State::status={apt}/status"]
        apt_get = ["apt-get", "-qq", *(f"-o{each}" for each in [*settings, f"Dir::State={apt}", f"Dir::Cache={apt}"])]
        call([*apt_get, "update"])
        call([*apt_get, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6"])
        for package in sorted(apt.glob("archives/*.deb")):
            call(["dpkg-deb", "--extract", package, root])
        # Python takes this script for its own executable, so the processes that a test starts are emulated too.
        qemu = shlex.join(["qemu-aarch64", "-cpu", "max,sve=off", "-L", str(root), "-0", str(python), f"{python}3"])
        python.write_text(f'#!/bin/sh\nexec {qemu} "$@"\n')
        python.chmod(0o755)
    # qemu would show the host's /proc/cpuinfo, on which onnxruntime crashes. A file under its root takes that place.
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text("".join(f"processor : {i}\n{NEOVERSE_V1}\n" for i in range(os.cpu_count() or 1)))
    return Port([python], "aarch64-manylinux_2_28", KERNEL_TESTS)


def windows(folder: Path) -> Port:
    """conda-forge's Python for Windows, run by wine."""
    root = folder / "root"
    if not (root / "python.exe").exists():
        source = ["--platform", "win-64", "--override-channels", "--channel", "conda-forge"]
        call(["micromamba", "create", "--yes", "--quiet", "--prefix", root, *source, f"python={OLDEST_PYTHON}"])
    # Wine's own C runtime lacks functions that numpy calls, so the one that comes with this Python is used.
    libraries = "ucrtbase=native,builtin;mscoree,mshtml="
    variables = {"WINEPREFIX": str(folder / "wine"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": libraries}
    call(["wine", "winecfg", "-v", "win10"], os.environ | variables)
    return Port(["wine", root / "python.exe"], "x86_64-pc-windows-msvc", WIDER_TESTS, variables=variables)


def floors(folder: Path) -> Port:
    """The oldest Python, with exactly the oldest release of each dependency. torch and Ray are left out."""
    call(["uv", "venv", "--quiet", "--clear", "--no-python-downloads", "--python", OLDEST_PYTHON, folder / "root"])
    tests = (*WIDER_TESTS, "tests/batch", "--ignore=tests/batch/test_ray.py")
    extras = ("batch", "gguf", "image")
    return Port([folder / "root/bin/python"], "x86_64-manylinux_2_28", tests, at_floors=True, extras=extras)


PORTS = {
    "arm64": (arm64, ["uv", "qemu-aarch64", "apt-get", "dpkg-deb"]),
    "windows": (windows, ["uv", "wine", "micromamba"]),
    "floors": (floors, ["uv"]),
}


def check(port: Port, folder: Path, tests: Sequence[str] | None) -> None:
    """Run the demo with nothing but Splice's own dependencies, and then the tests."""
    site, for_tests = folder / "site", folder / "for-tests"
    own = {"PYTHONPATH": port.search_path(site), "SPLICE_CACHE_DIR": "", "PYTHONDONTWRITEBYTECODE": ""}
    variables = {**os.environ, **own, **port.variables}
    version = call([*port.python, "-c", "import sys; print(*sys.version_info[:2], sep='.')"], variables)

    def install(target: Path, *requirements: str) -> None:
        wanted = [each.replace(">=", "==") if port.at_floors else each for each in requirements]
        machine = ["--python-platform", port.platform, "--python-version", version, "--only-binary", ":all:"]
        call(["uv", "pip", "install", "--quiet", "--exact", "--upgrade", "--target", target, *machine, *wanted])

    call(["uv", "build", "--quiet", "--wheel", "--clear", "--out-dir", folder / "wheel", ROOT])
    wheel = str(next(folder.glob("wheel/*.whl")))
    install(site, wheel, "--reinstall-package", PROJECT["name"], *PROJECT["dependencies"])
    call([*port.python, *SPLICE, "demo"], variables)

    optional = PROJECT["optional-dependencies"]
    tools = [each for each in optional["test"] if re.split("[^\\w-]", each)[0] in TEST_TOOLS]
    install(for_tests, *PROJECT["dependencies"], *tools, *(each for extra in port.extras for each in optional[extra]))
    variables["PYTHONPATH"] = port.search_path(site, for_tests)
    call([*port.python, "-m", "pytest", "-n0", "-q", "-p", "no:cacheprovider", *(tests or port.tests)], variables)


def call(command: Sequence[str | Path], variables: Mapping[str, str] | None = None) -> str:
    """Run a command that must succeed, show its output, and give its last line.

    All its streams are pipes, since Python under wine cannot start with a file as one.
    """
    limited, pipe, line = ["timeout", "--foreground", str(STEP_SECONDS), *command], subprocess.PIPE, ""
    with subprocess.Popen(limited, cwd=ROOT, env=variables, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT) as child:
        assert child.stdin and child.stdout
        child.stdin.close()
        for data in child.stdout:
            print(line := data.decode(errors="replace").rstrip(), flush=True)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, shlex.join(map(str, command)))
    return line


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ports", nargs="*", metavar="PORT", help=f"{', '.join(PORTS)} (default: all)")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/ports", help="for downloads, kept between runs")
    parser.add_argument("--tests", nargs=argparse.REMAINDER, help="pytest's arguments, in place of each port's tests")
    arguments = parser.parse_args()
    names = arguments.ports or list(PORTS)
    for name in names:
        if name not in PORTS:
            parser.error(f"There is no port {name!r}. Choose from {', '.join(PORTS)}.")
        if missing := [tool for tool in PORTS[name][1] if not shutil.which(tool)]:
            parser.error(f"The port {name} needs {', '.join(missing)} on the PATH.")
    results, status = [], 0
    for name in names:
        start, folder = time.monotonic(), arguments.folder.resolve() / name
        folder.mkdir(parents=True, exist_ok=True)
        try:
            check(PORTS[name][0](folder), folder, arguments.tests)
            results.append(f"{name}: passed in {time.monotonic() - start:.0f} s")
        except subprocess.SubprocessError as error:
            results.append(f"{name}: FAILED. {error}")
            status = 1
    print(*results, sep="\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
