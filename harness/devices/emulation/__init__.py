"""Running code that was written for a card where there is none."""

from ..triton_internals import interpreting
from ..vendors.facts import Vendor


def install(vendor: Vendor, everywhere: bool = True) -> None:
    """Patch Triton's interpreter, and stand in for the card, before an implementation is imported.

    Unless `everywhere`, the caller enters `host.OnTheHost` round the implementation's code.
    """
    from . import fake_device, host

    interpreting.install(vendor)
    fake_device.install(vendor)
    if everywhere:
        host.OnTheHost().__enter__()
