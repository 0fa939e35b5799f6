"""Emulating a GPU in a process that is the user's own, such as that of a test.

The patches to Triton's interpreter are permanent, since with no GPU a kernel cannot run without
them. The fake device, which makes torch appear to have a GPU, is there only inside a `with` block,
so that `torch.cuda.is_available()` stays false in other tests.
"""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..triton_internals import hooks, interpreting
from ..vendors.adapters import Adapter
from ..vendors.facts import vendor_named
from .host import OnTheHost

# The objects whose attributes the fake device replaces.
_OWNERS = (
    *(torch.cuda, torch.Tensor, torch._C, torch.version, torch.library.Library),
    *(torch.autograd.function.BackwardCFunction, Adapter),
)
_ABSENT = object()  # stands for the value of an attribute that does not exist

Attributes = Mapping[tuple[Any, str], Any]  # values, by their owner and their name


def _attributes() -> Attributes:
    """Return the present value of every attribute of the objects that the fake device changes."""
    return {(owner, name): value for owner in _OWNERS for name, value in vars(owner).items()}


def _set_all(attributes: Attributes) -> None:
    """Set each of these attributes, or delete it if its value is `_ABSENT`."""
    for (owner, name), value in attributes.items():
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)


@functools.cache
def interpret_from_now_on() -> None:
    """Run this process's Triton kernels in the patched interpreter, however Triton was imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    from ..triton_internals import driver
    from ..triton_internals.interpreting.late_start import convert_compiled_kernels

    hooks.load()
    vendor = vendor_named("cpu")
    interpreting.install(vendor)
    if not hooks.is_interpreting():
        convert_compiled_kernels()
    driver.install(vendor, vendor.target)


@functools.cache
def _fake_attributes() -> Attributes:
    """Install the fake device, take it out again, and return what it had put in place."""
    interpret_from_now_on()
    from . import fake_device

    before, path = _attributes(), os.environ.get("PATH", os.defpath)
    fake_device.install(vendor_named("cpu"))
    fakes = {key: x for key, x in _attributes().items() if before.get(key, _ABSENT) is not x}
    _set_all({key: before.get(key, _ABSENT) for key in fakes})
    os.environ["PATH"] = path
    return fakes


@contextlib.contextmanager
def fake_device_inside() -> Iterator[None]:
    """Make torch appear to have a GPU inside the block.

    The caller must also enter `OnTheHost`, which sends `device="cuda"` to the CPU.
    """
    fakes = _fake_attributes()
    real = {(owner, name): vars(owner).get(name, _ABSENT) for owner, name in fakes}
    _set_all(fakes)
    try:
        yield
    finally:
        _set_all(real)


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Run code that was written for a GPU, on CPU tensors."""
    with fake_device_inside(), OnTheHost():
        yield
