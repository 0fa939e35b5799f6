"""Loading `--impl` inside a user's program that `harness check -- COMMAND` is running.

The tracer, which records that program's calls, calls this module.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..devices.emulation import on_demand
from ..frontends.aten import schemas
from ..frontends.aten.op import AtenOp
from ..model.errors import HarnessError
from ..project import implementations
from ..workers.serving import describe_with_line
from . import binding

Function = Callable[..., Any]


def kernels_of(fields: Mapping[str, Any], device: str) -> dict[str, tuple[Function, Function]]:
    """Return, for each aten op of an implementation, a wrapper to call and the bare kernel.

    `fields` are those of an `Implementation`. The wrapper takes aten's arguments, and runs the
    kernel on a fake GPU if `device` is the CPU. The kernels are never registered with the
    dispatcher, so any aten call inside them runs PyTorch's own kernel.
    """
    implementation = implementations.Implementation(**fields)
    device_context = on_demand.as_on_a_gpu if device == "cpu" else contextlib.nullcontext
    try:
        # `kernels` receives what the implementation registers with `torch.library`, and
        # `kernels_offered` adds those that it lists in its `ATEN` dict or its folders.
        with device_context(), binding.intercepting(device) as kernels:
            module = implementations.load(implementation)
            kernels |= binding.kernels_offered(implementation, module)
    except Exception as error:
        message = f"cannot import {implementation.name}: {describe_with_line(error)}"
        raise HarnessError(message) from error

    def on_the_device(op: str, kernel: Function) -> Function:
        adapted = functools.cache(lambda: AtenOp(op).adapt(kernel))

        def call(*args: Any, **kwargs: Any) -> Any:
            with device_context():
                has_results = schemas.overload(op)._schema.returns
                return (adapted() if has_results else kernel)(*args, **kwargs)

        return call

    return {op: (on_the_device(op, kernel), kernel) for op, kernel in kernels.items()}
