"""Reading a launch's arguments as Triton reads them."""

from collections.abc import Mapping
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITFunction, mangle_type

from .launch import Launch
from .source import bundle_of


def arguments_of(kernel: JITFunction, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a launch's arguments by name, with the kernel's defaults and the launch's options."""
    given = dict(zip(kernel.arg_names, args, strict=False))
    if len(args) > len(given) or not given.keys().isdisjoint(kwargs):
        raise TypeError(f"{kernel.__name__}() is given too many arguments, or one twice")
    return {**{p.name: p.default for p in kernel.params if p.has_default}, **given, **kwargs}


def grid_of(grid: Any, arguments: dict[str, Any]) -> tuple[int, ...]:
    """Return the sizes of a grid, which may be given as a function of the arguments."""
    return tuple(int(size) for size in (grid(arguments) if callable(grid) else grid))


def describe(
    kernel: JITFunction, values: Mapping[str, Any], architecture: str, divisibility: bool = True
) -> Launch:
    """Return what a compiler needs to know of a launch, with Triton's specialisations applied.

    Parameters:
        kernel: The launched kernel.
        values: Its arguments by name, from `arguments_of`.
        architecture: The one to build for, such as "sm_90".
        divisibility: Whether to specialise on multiples of 16. Whether a kernel compiles does not
            depend on that, so leaving it out lets more launches share one answer.
    """
    functions = [value for value in values.values() if isinstance(value, JITFunction)]
    name, bundle = bundle_of(kernel, *functions)  # one module with all that the kernel uses
    signature, constants, divisible = [], [], []
    for parameter in kernel.params:
        value = values[parameter.name]
        specialised = not parameter.do_not_specialize
        is_one = type(value) is int and value == 1 and specialised
        is_constant = value is None or isinstance(value, tl.constexpr | JITFunction)
        if parameter.is_constexpr or is_one or is_constant:
            constants.append((parameter.name, bundle.literal(value)))
            continue
        signature.append((parameter.name, parameter.annotation_type or mangle_type(value)))
        number = value.data_ptr() if hasattr(value, "data_ptr") else value
        if type(number) is int and number % 16 == 0 and specialised and divisibility:
            divisible.append(parameter.name)
    warps, stages = values.get("num_warps") or 4, values.get("num_stages")
    described = (tuple(signature), tuple(constants), tuple(divisible))
    return Launch(name, bundle.text, *described, warps, stages, architecture)
