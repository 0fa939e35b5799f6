"""Making the arguments of an aten case.

A case holds the arguments of a forward, functional call (one that writes no argument). Those of a
backward op are captured from autograd after that call, and an `out` tensor takes the shape and
dtype of its result. An `Operand` is a case's description of one tensor: its dtype, its shape and
any range of indices or `listed` values. It `is_data` if it has neither and is not a mask.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._pytree import tree_leaves

from ...inputs.call import DeviceArg, GeneratorArg, TensorArg
from ...inputs.layouts import place
from ...judging.oracles.trace import QuietMode
from ...model.case import CASE_DTYPE, Case
from . import families, schemas, values
from .operands import BACKWARD_OF, DIFFERENTIATE, Operand, forward_op, operands, parse_operand

_MAX_CPU_ELEMENTS = 2**20  # the shapes of a larger call are derived on the meta device
_GRAD_OUTPUT_POSITION = 9  # a tensor's position decides its seed, and no input has this one

NamedArgs = dict[str, Any]  # arguments by their names in the schema
# Makes one tensor from its name, operand, input distribution, dtype, seed and position.
MakeValues = Callable[[str, Operand, str, torch.dtype, int, int], torch.Tensor]


class RefusedError(Exception):
    """aten does not take the call. Any other exception from this module is a bug of the harness."""


@contextlib.contextmanager
def _calling_aten() -> Iterator[None]:
    """Turn any exception from aten into a RefusedError."""
    try:
        yield
    except Exception as error:
        raise RefusedError(str(error)) from error


def call(op: Any, named_args: NamedArgs, device: torch.device) -> Any:
    """Call an overload on real tensors. Raises RefusedError."""
    # These two are placeholders for the arguments `device=` and `generator=`.
    objects = {DeviceArg: device, GeneratorArg: None}
    bound = pytree.tree_map(lambda leaf: objects.get(type(leaf), leaf), named_args)
    args, kwargs = schemas.as_dispatched(op, bound)
    with _calling_aten():
        return op(*args, **kwargs)


def tensors_in(op: Any, named_args: NamedArgs) -> list[torch.Tensor]:
    """Return the tensors among the arguments, in the order of the call."""
    return list(filter(torch.is_tensor, pytree.tree_leaves(schemas.as_dispatched(op, named_args))))


def needs_aten_call(case: Case) -> bool:
    """Return whether aten must be run to learn or check the case's arguments.

    That is so for a backward op, an op with `out`, and a fused norm.
    """
    has_out = schemas.out_names(schemas.overload(case.op))
    return bool(case.arg(BACKWARD_OF) or has_out or _is_fused_norm(case))


def describe_arguments(case: Case) -> NamedArgs:
    """Return the arguments, with a contiguous `TensorArg` for each tensor.

    A `TensorArg` describes a tensor. Its `values` is the word that a report shows for them, which
    is empty for an `out` tensor. `case.values` is the name of the case's input distribution.
    """

    def from_operand(name: str, operand: Operand, position: int) -> TensorArg:
        if operand.listed is not None:
            text = str(list(operand.listed))
        elif operand.is_data:
            text = case.values
        else:
            text = "mask" if operand.dtype == "bool" else "indices"
        return TensorArg(name, operand.shape, operand.dtype, values=text)

    def from_tensor(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [from_tensor(f"{name}[{index}]", item) for index, item in enumerate(value)]
        if not torch.is_tensor(value):
            return value
        text = case.values if value.is_floating_point() else "indices"
        text = "" if name in schemas.out_names(schemas.overload(case.op)) else text
        return TensorArg(name, tuple(value.shape), str(value.dtype)[len("torch.") :], values=text)

    if not needs_aten_call(case):
        return _arguments_in_case(case, from_operand)
    elements = max((operand.numel for operand in operands(case).values()), default=case.numel)
    # In a test of large sizes, a small input may have a result of many GB, as when it is upsampled.
    is_small = elements <= _MAX_CPU_ELEMENTS and not case.tests_overflow
    device = torch.device("cpu" if is_small else "meta")
    named_args = make_arguments(case, device)
    return {name: from_tensor(name, value) for name, value in named_args.items()}


def tensor_values(case: Case) -> list[torch.Tensor]:
    """Return each tensor's values on the CPU, equal wherever its layout makes elements overlap."""
    named_args = make_arguments(case, torch.device("cpu"), values.make)
    tensors = tensors_in(schemas.overload(case.op), named_args)
    return [place(x.shape, case.layout(index)).fitted(x) for index, x in enumerate(tensors)]


def make_arguments(
    case: Case, device: torch.device, make: MakeValues = values.make_cheaply
) -> NamedArgs:
    """Return the arguments, with real contiguous tensors. Raises RefusedError."""

    def make_tensor(name: str, operand: Operand, position: int) -> torch.Tensor:
        dtype = getattr(torch, operand.dtype)
        if device.type == "meta":
            return torch.empty(operand.shape, dtype=dtype, device=device)
        return make(name, operand, case.values, dtype, case.seed, position)

    named_args = _arguments_in_case(case, make_tensor)
    if not needs_aten_call(case):
        return named_args
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        if _is_fused_norm(case):
            _check_norm_sizes(case, named_args)
        if case.arg(BACKWARD_OF):
            named_args = _backward_arguments(case, named_args, device, make)
        if schemas.out_names(schemas.overload(case.op)):
            named_args |= _out_arguments(case, named_args, device)
    return named_args


def _arguments_in_case(case: Case, make_tensor: Callable[[str, Operand, int], Any]) -> NamedArgs:
    """Return the arguments that the case itself holds, with tensors from `make_tensor`.

    `device=` is added if no tensor decides the device, and always for `linspace` and `logspace`.
    """
    tensor_names = list(operands(case))

    def decode(name: str, schema_type: str, value: Any) -> Any:
        if operand := parse_operand(value):
            dtype = case.dtype if operand.dtype == CASE_DTYPE else operand.dtype
            return make_tensor(name, operand._replace(dtype=dtype), tensor_names.index(name))
        return _decoded(name, schema_type, value, case.dtype)

    named_args: NamedArgs = {}
    for name, argument in schemas.parameters(forward_op(case)).items():
        schema_type, value = schemas.type_name(argument), case.arg(name)
        if isinstance(value, tuple):
            named_args[name] = [
                decode(f"{name}[{index}]", schema_type, item) for index, item in enumerate(value)
            ]
        elif value is not None:
            named_args[name] = decode(name, schema_type, value)
        elif schema_type == "Device" and (
            not tensor_names or schemas.base_name(case.op).endswith("space")
        ):
            named_args[name] = DeviceArg()
    return named_args


def _decoded(name: str, schema_type: str, value: Any, case_dtype: str) -> Any:
    """Return a non-tensor argument as the op takes it. `schema_type` is its type in the schema."""
    try:
        if schema_type == "Generator":
            return GeneratorArg()
        if schema_type in ("ScalarType", "MemoryFormat"):
            return getattr(torch, case_dtype if value == CASE_DTYPE else value)
        if isinstance(value, str) and schema_type != "str":
            return None if value == "None" else float(value)
    except (AttributeError, TypeError, ValueError):
        raise RefusedError(f"{name} is a {schema_type}, which {value!r} is not") from None
    return value


def _is_fused_norm(case: Case) -> bool:
    """Return whether the op is a norm such as batch norm, which reads past a too short weight."""
    return "_norm" in case.op and families.family_of(case.op) == families.Family.NORM


def _check_norm_sizes(case: Case, named_args: NamedArgs) -> None:
    """Raise RefusedError for sizes that do not agree, which aten's fused norms do not check."""
    shapes = {name: tuple(x.shape) for name, x in named_args.items() if torch.is_tensor(x)}
    input_shape = shapes.pop("input", ())
    vectors = {shape for shape in shapes.values() if len(shape) == 1}
    if "batch" in case.op and vectors - {input_shape[1:2]}:
        raise RefusedError("a parameter has another size than the channels")
    if "C" in named_args and (named_args["N"], named_args["C"]) != input_shape[:2]:
        raise RefusedError("N and C are not the input's")
    with _calling_aten():
        dim = named_args.get("dim", 0)  # `g`, `v` and `dim` are the arguments of `weight_norm`
        if "g" in named_args and named_args["g"].numel() != named_args["v"].size(dim):
            raise RefusedError("g has another size than v")


def _out_arguments(case: Case, named_args: NamedArgs, device: torch.device) -> NamedArgs:
    """Return a tensor for each `out` argument, like the result of the functional overload."""
    op = schemas.overload(case.op)
    functional, outs = schemas.functional(op), schemas.out_names(op)
    names = dict(zip(schemas.parameters(op), schemas.parameters(functional), strict=False))
    given = {names[name]: value for name, value in named_args.items()}
    # A factory op, such as `zeros`, has `dtype` and `device` only where it has no `out`.
    if set(schemas.parameters(functional)) - set(schemas.parameters(op)) >= {"dtype", "device"}:
        given = named_args | {"dtype": getattr(torch, case.dtype), "device": device}
    copies = pytree.tree_map_only(torch.Tensor, torch.clone, given)
    results = tree_leaves(call(functional, copies, device))
    if len(results) != len(outs) or not all(map(torch.is_tensor, results)):
        raise RefusedError("its functional form does not give a tensor for each `out`")
    return {
        name: torch.zeros(result.shape, dtype=result.dtype, device=device)
        for name, result in zip(outs, results, strict=True)
    }


class _ArgumentCapture(QuietMode):
    """Keeps dense copies of the arguments of the first call of one overload."""

    def __init__(self, op: Any) -> None:
        super().__init__()
        self._op = op
        self.named_args: NamedArgs | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is self._op and self.named_args is None:
            self.named_args = pytree.tree_map_only(
                torch.Tensor,
                lambda x: x.detach().clone(memory_format=torch.contiguous_format),
                schemas.by_name(func, args, kwargs or {}),
            )
        return func(*args, **(kwargs or {}))


def _backward_arguments(
    case: Case, named_args: NamedArgs, device: torch.device, make: MakeValues
) -> NamedArgs:
    """Return the arguments with which autograd calls a backward op after the forward call."""
    op = schemas.overload(case.op)
    # The case names its forward op under `BACKWARD_OF`, and under `DIFFERENTIATE` the arguments
    # that require grad, if not all do.
    functional, names = schemas.functional(op), case.arg(DIFFERENTIATE) or list(named_args)
    wanted = pytree.tree_leaves([named_args.get(name) for name in names])
    leaves = [x.requires_grad_() for x in wanted if torch.is_tensor(x) and x.is_floating_point()]
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        torch.default_generator.manual_seed(case.seed)
        results = tree_leaves(call(forward_op(case), named_args, device))
        output = next((x for x in results if torch.is_tensor(x) and x.requires_grad), None)
        if output is None:
            raise RefusedError(f"no result of {case.arg(BACKWARD_OF)} requires grad")
        grad_output, operand = torch.empty_like(output), Operand(CASE_DTYPE, tuple(output.shape))
        if not output.is_meta:
            grad_output = make(
                "", operand, "normal", output.dtype, case.seed, _GRAD_OUTPUT_POSITION
            )
        with _calling_aten(), _ArgumentCapture(functional) as capture:
            torch.autograd.grad(output, leaves, grad_output, allow_unused=True)
    if capture.named_args is None:
        raise RefusedError(f"the backward pass of {case.arg(BACKWARD_OF)} does not call it")
    renamed = dict(zip(schemas.parameters(functional), schemas.parameters(op), strict=True))
    return _as_saved_on_a_gpu({renamed[name]: value for name, value in capture.named_args.items()})


def _as_saved_on_a_gpu(named_args: NamedArgs) -> NamedArgs:
    """Fill in what a forward op saves for its backward pass on a GPU, but leaves empty on the CPU.

    That is the bag of each index in `embedding_bag`, and the statistics of a batch norm that is not
    training.
    """
    if "offset2bag" in named_args and not named_args["offset2bag"].numel():
        offsets = named_args["offsets"]
        positions = torch.arange(
            named_args["indices"].numel(), dtype=offsets.dtype, device=offsets.device
        )
        bags = torch.bucketize(positions, offsets, right=True) - 1
        return named_args | {"offset2bag": bags.to(offsets.dtype)}
    if "save_invstd" not in named_args or named_args["train"] or named_args["running_var"] is None:
        return named_args
    variance = named_args["running_var"].double() + named_args["eps"]
    invstd = variance.rsqrt().to(named_args["save_invstd"].dtype)
    mean = named_args["running_mean"].to(invstd, copy=True)
    return named_args | {"save_mean": mean, "save_invstd": invstd}
