"""Triton's interpreter, made to behave as a card does."""

from ..vendors.facts import Vendor


def patch(vendor: Vendor) -> None:
    """Call once, with TRITON_INTERPRET=1 set."""
    from . import launches, memory, numerics, scalars, syntax

    numerics.install(vendor)
    scalars.install()
    syntax.install()
    memory.install(vendor)
    launches.install(vendor)


def install(vendor: Vendor, everywhere: bool = True) -> None:
    """`patch`, and stand in for the card too. Call it before the implementation is imported.

    Unless `everywhere`, the caller enters `host.OnTheHost` round the implementation's code.
    """
    from . import fake_device, host

    patch(vendor)
    fake_device.install(vendor)
    if everywhere:
        host.OnTheHost().__enter__()
