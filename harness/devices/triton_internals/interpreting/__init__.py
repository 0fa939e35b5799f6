"""Patches that make Triton's interpreter behave as a GPU does. `probes.py` tests each of them."""

from ...vendors.facts import Vendor


def install(vendor: Vendor) -> None:
    """Patch the interpreter to stand in for `vendor`. Call this once, with TRITON_INTERPRET=1.

    Raise UnknownTritonError if Triton lacks something that is patched. On a version outside
    `SUPPORTED`, the probes are run too, and one that fails raises the same error.
    """
    from ..patching import SUPPORTED, VERSION, UnknownTritonError

    try:
        from . import (
            gathers,
            kernels,
            launches,
            libdevice,
            memory,
            numerics,
            overheads,
            reductions,
            scalars,
            syntax,
            tuning,
        )

        numerics.install(vendor)
        reductions.install()
        libdevice.install()
        overheads.install()
        scalars.install()
        syntax.install()
        gathers.install()
        memory.install(vendor)
        tuning.install(vendor)
        kernels.install(launches.Launcher(vendor).run)
    except (AttributeError, ImportError) as error:
        raise UnknownTritonError(str(error)) from error
    if not SUPPORTED[0] <= VERSION <= SUPPORTED[1]:
        from .probes import failures

        if failed := failures():
            raise UnknownTritonError(f"these patches do not work: {'; '.join(failed)}")
