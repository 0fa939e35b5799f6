"""Detection and the adapters, against mocks of each vendor's torch."""

import dataclasses
import importlib.machinery
import os
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from conftest import HARNESS
from harness.devices.vendors import adapters
from harness.devices.vendors.facts import VENDORS
from harness.model.errors import HarnessError


@pytest.fixture
def machine(monkeypatch):
    """A machine with no GPU, and a torch built for none."""
    gpu = SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: 1,
        default_generators=("first", "second"),
        get_device_properties=lambda index: SimpleNamespace(),
        get_device_name=lambda index: "Mock 9000",
    )
    monkeypatch.setattr(adapters.Adapter, "module", gpu)
    monkeypatch.setattr(torch.version, "cuda", None)
    for name, vendor in VENDORS.items():
        monkeypatch.setitem(VENDORS, name, dataclasses.replace(vendor, device_files=()))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return gpu


def test_each_vendor_is_told_from_the_cuda_that_it_poses_as(machine, monkeypatch):
    assert adapters.detect() == "cpu"
    monkeypatch.setattr(torch.version, "cuda", "12.1")
    assert adapters.detect() == "cuda"
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert adapters.detect() == "rocm"
    monkeypatch.setattr(torch, "__version__", "2.8.0+metax3.3")
    assert adapters.detect() == "metax"
    torch_npu = ModuleType("torch_npu")
    torch_npu.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None)
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    assert adapters.detect() == "ascend"


def test_a_driver_that_does_not_work_is_an_error_but_a_cuda_build_is_not(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.1")
    machine.is_available = lambda: False
    assert adapters.detect() == "cpu"
    monkeypatch.setitem(
        VENDORS, "cuda", dataclasses.replace(VENDORS["cuda"], device_files=(__file__,))
    )
    with pytest.raises(HarnessError, match="has a driver for cuda"):
        adapters.detect()
    with pytest.raises(HarnessError, match="--emulate"):
        adapters.require_gpu("metax")


@pytest.mark.parametrize(("vendor", "megabytes"), [("ascend", 192), ("metax", 8), ("rocm", 256)])
def test_an_adapter_knows_its_cache_generator_and_name(machine, vendor, megabytes):
    adapter = adapters.adapter_for(vendor)
    assert adapter.cache_bytes() == megabytes * 2**20
    assert adapter.default_generator() == "second"
    assert adapter.describe()["device"] == "Mock 9000"
    assert adapter.reference_device.type == ("cpu" if vendor == "ascend" else "cuda")


def test_integrated_graphics_are_no_broken_rocm_machine(machine, monkeypatch, tmp_path):
    with_driver = dataclasses.replace(VENDORS["rocm"], device_files=(__file__,))
    monkeypatch.setitem(VENDORS, "rocm", with_driver)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "absent"))
    assert adapters.detect() == "cpu"
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(HarnessError, match="has a driver for rocm"):
        adapters.detect()


def test_a_stream_is_held_with_no_sleep_kernel(machine, monkeypatch):
    monkeypatch.setattr(adapters, "_ballast", lambda device: ballast)
    ballast = torch.ones(1)
    adapters.adapter_for("metax").hold(1_000_000)
    assert ballast._version == 3


def test_doctor_writes_its_file_when_torch_does_not_load(project):
    (project.folder / "torch.py").write_text("raise RuntimeError('Failed to load torch_npu')")
    broken = {"env": {**os.environ, "PYTHONPATH": "."}, "capture_output": True, "text": True}
    doctor, check = (subprocess.run([*HARNESS, name], **broken) for name in ("doctor", "check"))
    assert (doctor.returncode, check.returncode) == (2, 2)
    assert "set_env.sh" in (project.folder / "results" / "doctor.json").read_text()
    assert "harness doctor" in check.stderr
    assert "Traceback" not in doctor.stderr + check.stderr
