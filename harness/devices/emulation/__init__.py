"""Running code that was written for a GPU on a machine that has none.

Triton's interpreter runs the kernels, and a fake device makes `torch.cuda` appear to work.
"""

import contextlib

from ..triton_internals import interpreting
from ..vendors.facts import Vendor, vendor_named


def install(vendor: Vendor, everywhere: bool = True) -> None:
    """Patch Triton's interpreter and install the fake device. Call this before any kernel's import.

    With `everywhere`, `device="cuda"` means the CPU from now on. Without it, that holds only where
    the caller enters `host.OnTheHost`.
    """
    from . import fake_device, host

    interpreting.install(vendor)
    fake_device.install(vendor)
    if everywhere:
        host.OnTheHost().__enter__()


def fake_gpu() -> contextlib.AbstractContextManager[object]:
    """Return a context in which a library that needs a GPU can be imported. No kernel can run."""
    from . import fake_device, host

    if not fake_device.is_installed():
        fake_device.install(vendor_named("cpu"))
    return host.OnTheHost()
