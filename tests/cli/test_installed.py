"""The package as a wheel, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from conftest import ROOT
from harness.cli import bundling as bundle


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site-packages")
    for name in ("harness", "ops", "reports", "suites"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source]
    pip.append("--no-build-isolation")
    done = subprocess.run(pip, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return site


def test_it_runs_from_a_project_with_an_ops_of_its_own(project, site):
    (project.folder / "ops").mkdir()
    (project.folder / "ops" / "softmax.py").write_text("THEIRS = 1")

    def python(*args):
        command = [sys.executable, *map(str, args)]
        environment = {**os.environ, "PYTHONPATH": str(site)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout

    python("-c", "from ops.softmax import THEIRS")
    small = ("--op=prod", "--shape=9", "--vendor=cpu", "--jobs=1")
    answer = json.loads(python(site / "bin" / "harness", "run", *small, "--json"))
    header = json.loads((project.folder / "results" / answer["run"] / "run.json").read_text())
    assert header["implementations"]["ops"]["path"] == str(site / "ops")
    compared = python(site / "bin" / "harness", "compare", "--baseline=cuda", "--target=ascend")
    assert compared.startswith("Reference runs")
    suites = ("-m", "pytest", "-p", "suites.plugin", "--pyargs", "suites", "--benchmark-skip")
    assert re.search(r"\b4 passed", python(*suites, *small))


def test_the_bundled_wheel_asks_for_neither_torch_nor_triton(tmp_path):
    with zipfile.ZipFile(bundle._build_wheel(tmp_path)) as wheel:
        names = wheel.namelist()
        metadata = wheel.read(next(name for name in names if name.endswith("METADATA"))).decode()
    needs = [n for n in metadata.splitlines() if n.startswith("Requires-Dist") and "extra" not in n]
    assert len(needs) > 5
    assert not any("torch" in line or "triton" in line for line in needs)
    assert "harness/store/reference_runs/cuda-measured/run.json" in names
