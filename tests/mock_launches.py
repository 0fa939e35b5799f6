"""`ops` as on an H100, with Triton's own specialising of arguments and no kernel run.

Import it before Triton, in a process of its own.
"""

import functools
import os
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "0"

import torch
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from harness.devices.triton_internals import driver
from harness.devices.vendors.facts import VENDORS
from ops import registered

driver.install(VENDORS["cuda"], ("cuda", 90, 32))
LAUNCHES = []  # the kernel, grid, trailing arguments, and whether it went through Triton


def specialised(kernel, args, options):
    *_, binder = kernel.device_caches[0]
    return binder(*args, **options)[1:]


class Build(CompiledKernel):
    function = packed_metadata = None

    def __init__(self, kernel, args, options):
        self.kernel, self.options = kernel, options
        self.leading = args[:4]
        self.built_for = specialised(kernel, args, options)

    def __del__(self):
        pass

    @property
    def run(self):
        # With scratch memory, Triton 3.6's launcher takes the same arguments as later versions'.
        launcher = functools.partial(self.launch)
        launcher.global_scratch_size = 1
        return launcher

    def launch(self, *given):
        grid, args = given[:3], given[9:]
        tensors = [  # for those that are given as addresses
            SimpleNamespace(dtype=first.dtype, data_ptr=lambda at=at: at)
            if isinstance(first, torch.Tensor) and isinstance(at, int)
            else at
            for first, at in zip(self.leading, args, strict=False)
        ]
        assert specialised(self.kernel, (*tensors, *args[4:]), self.options) == self.built_for
        LAUNCHES.append((self.kernel.__name__, grid, args[4:], self.options, False))


def through_triton(kernel, *args, grid, warmup, **options):
    LAUNCHES.append((kernel.__name__, grid, args[4:], options, True))
    return Build(kernel, args, options)


JITFunction.run = through_triton
registered.needs_dispatcher = lambda *_: False  # meta tensors stand in for large ones
