"""`ops` as on an H100, with Triton's own specialising of arguments and no kernel run.

Import it before Triton, in a process of its own.
"""

import os

os.environ["TRITON_INTERPRET"] = "0"

from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from harness.triton_internals import driver
from harness.vendors.facts import VENDORS

driver.install(VENDORS["cuda"], ("cuda", 90, 32))
LAUNCHES = []  # the kernel, grid, trailing arguments, and whether it went through Triton


def specialised(kernel, args, options):
    *_, binder = kernel.device_caches[0]
    return binder(*args, **options)[1:]


class Build(CompiledKernel):
    function = packed_metadata = None

    def __init__(self, kernel, args, options):
        self.kernel, self.options = kernel, options
        self.built_for = specialised(kernel, args, options)

    def __del__(self):
        pass

    def run(self, *given):
        grid, args = given[:3], given[9:]
        assert specialised(self.kernel, args, self.options) == self.built_for
        LAUNCHES.append((self.kernel.__name__, grid, args[4:], self.options, False))


def through_triton(kernel, *args, grid, warmup, **options):
    LAUNCHES.append((kernel.__name__, grid, args[4:], options, True))
    return Build(kernel, args, options)


JITFunction.run = through_triton
