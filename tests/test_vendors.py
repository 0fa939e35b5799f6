"""Detection and the adapters, against mocks of each vendor's torch."""

import dataclasses
import importlib.machinery
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from harness.errors import HarnessError
from harness.vendors import adapters
from harness.vendors.facts import VENDORS


@pytest.fixture
def machine(monkeypatch):
    """A machine with no card, and a torch built for none."""
    card = SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: 1,
        default_generators=("first", "second"),
        get_device_properties=lambda index: SimpleNamespace(),
        get_device_name=lambda index: "Mock 9000",
    )
    monkeypatch.setattr(adapters.Adapter, "module", card)
    monkeypatch.setattr(torch.version, "cuda", None)
    for name, vendor in VENDORS.items():
        monkeypatch.setitem(VENDORS, name, dataclasses.replace(vendor, device_files=()))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return card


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
        adapters.require_card("metax")


@pytest.mark.parametrize(("vendor", "megabytes"), [("ascend", 192), ("metax", 8), ("rocm", 256)])
def test_an_adapter_knows_its_cache_generator_and_name(machine, vendor, megabytes):
    adapter = adapters.adapter_for(vendor)
    assert adapter.cache_bytes() == megabytes * 2**20
    assert adapter.default_generator() == "second"
    assert adapter.describe()["device"] == "Mock 9000"
    assert adapter.reference_device.type == ("cpu" if vendor == "ascend" else "cuda")
