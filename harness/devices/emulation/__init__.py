"""Running code that was written for a GPU on a machine that has none."""

from ..triton_internals import interpreting
from ..vendors.facts import Vendor


def install(vendor: Vendor, everywhere: bool = True) -> None:
    """Patch Triton's interpreter and install the fake device. Call this before any kernel's import.

    Unless `everywhere` is true, the caller must enter `host.OnTheHost` around the user's code.
    """
    from . import fake_device, host

    interpreting.install(vendor)
    fake_device.install(vendor)
    if everywhere:
        host.OnTheHost().__enter__()
