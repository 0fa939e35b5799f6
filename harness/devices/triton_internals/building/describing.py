"""Reading a launch's arguments as Triton reads them."""

import operator
from collections.abc import Mapping
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITFunction, mangle_type

from .launch import Launch
from .source import Bundle, bundle_of, tuple_literal


class ArgumentTypeError(TypeError):
    """Triton cannot pass a value of this type to a kernel, such as a list or a NumPy integer."""


def arguments_of(kernel: JITFunction, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a launch's arguments by name, with the kernel's defaults and the launch's options."""
    given = dict(zip(kernel.arg_names, args, strict=False))
    if len(args) > len(given) or not given.keys().isdisjoint(kwargs):
        raise TypeError(f"{kernel.__name__}() is given too many arguments, or one twice")
    return {**{p.name: p.default for p in kernel.params if p.has_default}, **given, **kwargs}


def grid_of(grid: Any, arguments: dict[str, Any]) -> tuple[int, ...]:
    """Return the sizes of a grid, which may be given as a function of the arguments.

    Like Triton's launcher, raise TypeError for a size that is a float, even a whole one.
    """
    return tuple(map(operator.index, grid(arguments) if callable(grid) else grid))


def _is_constant(value: Any, specialised: bool) -> bool:
    """Return whether Triton compiles an argument's value into the kernel, as it does with a 1."""
    is_one = type(value) is int and value == 1 and specialised
    return is_one or value is None or isinstance(value, tl.constexpr | JITFunction)


def _type_of(value: Any, bundle: Bundle) -> str:
    """Return an argument's type, such as "*fp32".

    For a tuple this is Python source that also holds its constants. The strides `(64, 1)` give
    `('i32', tl.constexpr(1), )`. `bundle` is the source of the module that will be compiled, and
    its `literal` gives the source of a constant.
    """

    def source_of(item: Any) -> str:
        if _is_constant(item, specialised=True):
            return f"tl.constexpr({bundle.literal(item)})"
        return _type_of(item, bundle) if isinstance(item, tuple) else repr(_type_of(item, bundle))

    if isinstance(value, tuple):
        return tuple_literal(value, map(source_of, value))
    try:
        return mangle_type(value)
    except TypeError as error:
        if callable(value):  # Triton's own jit functions have another class in the interpreter
            raise
        raise ArgumentTypeError(str(error)) from None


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
        if parameter.is_constexpr or _is_constant(value, specialised):
            constants.append((parameter.name, bundle.literal(value)))
            continue
        signature.append((parameter.name, parameter.annotation_type or _type_of(value, bundle)))
        number = value.data_ptr() if hasattr(value, "data_ptr") else value
        if type(number) is int and number % 16 == 0 and specialised and divisibility:
            divisible.append(parameter.name)
    warps, stages = values.get("num_warps") or 4, values.get("num_stages")
    described = (tuple(signature), tuple(constants), tuple(divisible))
    return Launch(name, bundle.text, *described, warps, stages, architecture)
