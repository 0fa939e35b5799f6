"""The package as a wheel, outside the checkout; and its Python API."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

import harness
from conftest import ROOT
from harness import bundle
from harness.errors import HarnessError


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site-packages")
    for name in ("harness", "ops", "reports", "suites"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source]
    done = subprocess.run(pip, capture_output=True, text=True)
    if "setuptools" in done.stderr and done.returncode:
        pytest.skip("building a wheel needs a package index, for setuptools")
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
    assert "2 passed" in python(*suites, *small)


def test_the_bundled_wheel_asks_for_neither_torch_nor_triton(tmp_path):
    with zipfile.ZipFile(bundle._own_wheel(tmp_path)) as wheel:
        names = wheel.namelist()
        metadata = wheel.read(next(name for name in names if name.endswith("METADATA"))).decode()
    needs = [n for n in metadata.splitlines() if n.startswith("Requires-Dist") and "extra" not in n]
    assert len(needs) > 5
    assert not any("torch" in line or "triton" in line for line in needs)
    assert "harness/reference_runs/cuda-measured/run.json" in names


def test_the_api_judges_and_times():
    def halves(x, dim):
        return x.log_softmax(dim) / 2

    def right(x, dim):
        return x.float().log_softmax(dim).to(x.dtype).contiguous()

    assert harness.judge("log_softmax", right, (3, 50), dtype=torch.half, layout="transposed")
    wrong = harness.measure("log_softmax", halves, (3, 50), dim=0)
    assert (bool(wrong), wrong.faults[0].kind, wrong.time_us) == (False, "wrong_value", None)
    assert "log_softmax/float32/3x50/dim=0" in repr(wrong)
    timed = harness.measure("log_softmax", right, (3, 50))
    assert timed.time_low_us <= timed.time_us <= timed.time_high_us
    assert (timed.speedup is None) == (timed.evidence == "emulated")
    with pytest.raises(HarnessError, match="did you mean dim"):
        harness.judge("log_softmax", right, (3, 4), dims=0)
    with pytest.raises(HarnessError, match="did you mean prod"):
        harness.judge("prodd", right, (3,))
