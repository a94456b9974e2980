#!/usr/bin/env python3
"""Install the last commit in each way that users do, and run it outside the checkout.

Each row gets a new environment. docs/testing.md says what is checked.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXTRAS = "cpu,demo,tune"
# What is installed, the Python, and the dependencies' versions.
ROWS = {
    "wheel-oldest": ("wheel", "oldest", "oldest"),
    "wheel-newest": ("wheel", "newest", "newest"),
    "sdist": ("sdist", "newest", "newest"),
    "git": ("git", "oldest", "newest"),
}
FILES = (
    "import importlib.metadata as m, json;"
    "print(json.dumps([str(file) for file in m.files('deploy-nms')]))"
)
VERSIONS = (
    "import platform, numpy, onnx, onnxruntime as ort;"
    "print(f'Python {platform.python_version()}, onnxruntime {ort.__version__},"
    " onnx {onnx.__version__}, NumPy {numpy.__version__}')"
)


class Failed(Exception):
    pass


def run(*command: str | Path, folder: Path, **variables: str) -> str:
    environment = {name: v for name, v in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"{' '.join(map(str, command))}\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def tracked(checkout: Path) -> set[str]:
    return set(run("git", "ls-files", folder=checkout).splitlines())


def compare(what: str, found: set[str], wanted: set[str]) -> None:
    if found != wanted:
        raise Failed(f"{what} lacks {sorted(wanted - found)}, and adds {sorted(found - wanted)}.")


def check_sdist(sdist: Path, checkout: Path) -> None:
    with tarfile.open(sdist) as archive:
        found = {name.partition("/")[2] for name in archive.getnames()}
    wanted = {name for name in tracked(checkout) if not name.startswith(".")}
    compare("The sdist", found, wanted | {"PKG-INFO"})


def check_files(python: Path, checkout: Path, folder: Path) -> None:
    """The package's files, the plugins' sources, two libraries and the licence. Nothing else."""
    names = json.loads(run(python, "-c", FILES, folder=folder))
    found = {re.sub(r"_native\..*\.so|deploy_nms-.*\.dist-info", "*", name) for name in names}
    found = {name for name in found if not re.match(r"\.\./|\*/(?!licenses)|.*\.pyc$", name)}
    sources = tracked(checkout)
    wanted = {name for name in sources if name.startswith("deploy_nms/")}
    wanted |= {f"deploy_nms/{name}" for name in sources if re.match("plugins/(?!tests/)", name)}
    wanted |= {"deploy_nms/*", "deploy_nms/libdeploy_nms_onnxruntime.so", "*/licenses/LICENSE"}
    compare("The installed package", found, wanted)


def check_installed(environment: Path, checkout: Path, *, plugins: bool) -> str:
    python, command = environment / "bin/python", environment / "bin/deploy-nms"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        check_files(python, checkout, folder)
        shutil.copy(checkout / "tests/support/scene_files.py", folder)
        run(python, shutil.copy(checkout / "scripts/installed_jobs.py", folder), folder=folder)
        if plugins:
            cache = str(folder / "cache")
            run(command, "plugins", "--arch=87", "-o", "lib", folder=folder, DEPLOY_NMS_CACHE=cache)
            wanted = ["onnxruntime_cuda", "torch"]
            wanted += ["tensorrt", "tensorrt_dynamic"] if os.environ.get("TENSORRT_ROOT") else []
            if absent := [n for n in wanted if not (folder / f"lib/libdeploy_nms_{n}.so").exists()]:
                raise Failed(f"`plugins` did not write the libraries for {absent}.")
        return run(python, "-c", VERSIONS, folder=folder).strip()


def oldest_versions(checkout: Path) -> str:
    """Constraints that hold each dependency to the series of its floor."""
    project = (checkout / "pyproject.toml").read_text().partition("[project]")[2]
    floors = re.findall(r'"([\w-]+)>=([\d.]+)"', project.partition("[dependency-groups]")[0])
    return "\n".join(f"{name}=={floor}{'.*' if '.' in floor else '.0.*'}" for name, floor in floors)


def check_row(row: str, pythons: dict[str, str], work: Path, *, plugins: bool) -> str:
    source, age, versions = ROWS[row]
    checkout, environment, built = work / "clone", work / row, work / f"{row}-built"
    run(pythons[age], "-m", "venv", environment, folder=work)
    python = environment / "bin/python"
    pip = (python, "-m", "pip", "install", "--quiet")
    url = f"git+file://localhost{checkout}"  # The pip of Python 3.10 needs a host in it.
    if source != "git":
        builder = work / f"{row}-builder"
        run(pythons[age], "-m", "venv", builder, folder=work)
        run(builder / "bin/python", *pip[1:], "build", folder=work)
        run(builder / "bin/pyproject-build", f"--{source}", "-o", built, checkout, folder=work)
        (archive,) = built.iterdir()
        url = archive.as_uri()
        if source == "sdist":
            check_sdist(archive, checkout)
    constraints = work / "constraints.txt"
    constraints.write_text(oldest_versions(checkout) if versions == "oldest" else "")
    extras = f"{EXTRAS},tensorrt" if plugins else EXTRAS
    run(*pip, "--constraint", constraints, f"deploy-nms[{extras}] @ {url}", folder=work)
    return check_installed(environment, checkout, plugins=plugins)


def check_rows(options: argparse.Namespace) -> bool:
    pythons, passed = {"oldest": options.oldest_python, "newest": options.newest_python}, True
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        run("git", "clone", ROOT, "clone", folder=work)
        for row in options.row or ROWS:
            try:
                versions = check_row(row, pythons, work, plugins=not options.no_plugins)
                print(f"{row:<13} passed  {versions}", flush=True)
            except (Failed, OSError) as error:
                print(f"{row:<13} FAILED  {error}", flush=True)
                passed = False
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--oldest-python", default="python3.10")
    parser.add_argument("--newest-python", default="python3.14")
    parser.add_argument("--row", action="append", choices=ROWS, help="can be repeated")
    parser.add_argument("--no-plugins", action="store_true", help="for a machine with no nvcc")
    parser.add_argument(
        "--installed",
        type=Path,
        metavar="VENV",
        help="install nothing, and check this environment's copy, without `plugins`",
    )
    options = parser.parse_args()
    try:
        if options.installed:
            print("passed ", check_installed(options.installed.absolute(), ROOT, plugins=False))
        elif not check_rows(options):
            sys.exit(1)
    except (Failed, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
