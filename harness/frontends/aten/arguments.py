"""A case's arguments. A backward op's come from its forward, and `out` from its result."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ...inputs.call import DeviceArg, GeneratorArg, TensorArg, leaves, map_leaves
from ...inputs.layouts import place
from ...judging.oracles.trace import QuietMode, outputs_of
from ...model.case import FOLLOWS, Case
from . import families, schemas, values
from .operands import BACKWARD_OF, DIFFERENTIATE, Operand, decoded, operand, operands, stated_op

_CPU_ELEMENTS = 2**20
Named = dict[str, Any]
Make = Callable[..., torch.Tensor]


def _stated(case: Case, tensor: Callable[[str, Operand, int], Any]) -> Named:
    op, args, turns = stated_op(case), dict(case.args), list(operands(case))

    def leaf(name: str, kind: str, value: Any) -> Any:
        if found := operand(value):
            typed = found._replace(dtype=case.dtype) if found.dtype == FOLLOWS else found
            return tensor(name, typed, turns.index(name))
        return GeneratorArg() if kind == "Generator" else decoded(kind, value, case.dtype)

    named: Named = {}
    for name, argument in schemas.parameters(op).items():
        kind, value = schemas.kind_of(argument), args.get(name)
        if isinstance(value, tuple):
            named[name] = [leaf(f"{name}[{at}]", kind, item) for at, item in enumerate(value)]
        elif value is not None:
            named[name] = leaf(name, kind, value)
        elif kind == "Device" and (not turns or schemas.stem(case.op).endswith("space")):
            named[name] = DeviceArg()
    return named


def is_derived(case: Case) -> bool:
    return bool(
        case.arg(BACKWARD_OF) or schemas.outs(schemas.overload(case.op)) or trusts_sizes(case)
    )


def described(case: Case) -> Named:
    """With a `TensorArg` for each tensor, not yet in its layout."""

    def stated(name: str, own: Operand, turn: int) -> TensorArg:
        values = case.values if own.is_data else "" if own.dtype == "bool" else "indices"
        values = str(list(own.listed)) if own.listed is not None else values or "mask"
        return TensorArg(name, own.shape, own.dtype, values=values)

    if not is_derived(case):
        return _stated(case, stated)
    small = (
        max((each.numel for each in operands(case).values()), default=case.numel) <= _CPU_ELEMENTS
    )
    real, outs = (
        made(case, torch.device("cpu" if small else "meta")),
        schemas.outs(schemas.overload(case.op)),
    )

    def seen(name: str, x: Any) -> Any:
        if isinstance(x, list):
            return [seen(f"{name}[{at}]", item) for at, item in enumerate(x)]
        if not torch.is_tensor(x):
            return x
        recipe = "" if name in outs else case.values if x.is_floating_point() else "indices"
        return TensorArg(name, tuple(x.shape), str(x.dtype).removeprefix("torch."), values=recipe)

    return {name: seen(name, value) for name, value in real.items()}


def made(case: Case, device: torch.device, make: Make = values.rough) -> Named:
    """With real tensors, contiguous."""

    def tensor(name: str, own: Operand, turn: int) -> torch.Tensor:
        dtype = getattr(torch, own.dtype)
        if device.type == "meta":
            return torch.empty(own.shape, dtype=dtype, device=device)
        return make(name, own, case.values, dtype, case.seed, turn)

    op, named = schemas.overload(case.op), _stated(case, tensor)
    with (
        warnings.catch_warnings(),
        torch.random.fork_rng(devices=[]) if is_derived(case) else contextlib.nullcontext(),
    ):
        warnings.simplefilter("ignore")
        _check_sizes(case, named)
        if case.arg(BACKWARD_OF):
            named = _backward_call(case, named, device, make)
        if outs := schemas.outs(op):
            pure = schemas.functional(op)
            given = dict(zip(schemas.parameters(op), schemas.parameters(pure), strict=False))
            own = {given[name]: value for name, value in named.items()}
            if set(schemas.parameters(pure)) - set(schemas.parameters(op)) >= {"dtype", "device"}:
                own = named | {"dtype": getattr(torch, case.dtype), "device": device}
            results = outputs_of(call(pure, map_leaves(_cloned, own), device))
            named |= {
                name: torch.zeros(x.shape, dtype=x.dtype, device=device)
                for name, x in zip(outs, results, strict=True)
            }
    return named


def trusts_sizes(case: Case) -> bool:
    """aten's fused norms read and write past a parameter that is too short."""
    return "_norm" in case.op and families.family_of(case.op) == families.NORM


def _check_sizes(case: Case, named: Named) -> None:
    if trusts_sizes(case):
        channels = {
            x.numel()
            for name, x in named.items()
            if torch.is_tensor(x) and x.dim() == 1 and name != "input"
        }
        if "batch" in case.op and channels - {named["input"].shape[1]}:
            raise RuntimeError("a parameter has another size than the channels")
        if "C" in named and (named["N"], named["C"]) != named["input"].shape[:2]:
            raise RuntimeError("N and C are not the input's")
        if "g" in named and named["g"].numel() != named["v"].shape[named.get("dim", 0)]:
            raise RuntimeError("g has another size than v")


def _cloned(leaf: Any) -> Any:
    return leaf.clone() if torch.is_tensor(leaf) else leaf


def call(op: Any, named: Named, device: torch.device) -> Any:
    def placed(leaf: Any) -> Any:
        return {DeviceArg: device, GeneratorArg: None}.get(type(leaf), leaf)

    args, kwargs = schemas.as_dispatched(op, map_leaves(placed, named))
    return op(*args, **kwargs)


def tensors_in(op: Any, named: Named) -> list[Any]:
    """In the order of the call."""
    found = leaves(schemas.as_dispatched(op, named))
    return [leaf for leaf in found if isinstance(leaf, torch.Tensor | TensorArg)]


def inputs(case: Case) -> list[torch.Tensor]:
    tensors = tensors_in(schemas.overload(case.op), made(case, torch.device("cpu"), values.make))
    return [place(x.shape, case.layout(at)).fitted(x) for at, x in enumerate(tensors)]


class _Capture(QuietMode):
    def __init__(self, op: Any) -> None:
        super().__init__()
        self._op = op
        self.named: Named | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is self._op and self.named is None:
            self.named = map_leaves(_dense, schemas.by_name(func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def _dense(leaf: Any) -> Any:
    return (
        leaf.detach().clone(memory_format=torch.contiguous_format)
        if torch.is_tensor(leaf)
        else leaf
    )


def _backward_call(case: Case, named: Named, device: torch.device, make: Make) -> Named:
    """That which autograd makes after the forward call."""
    op = schemas.overload(case.op)
    capture, wanted = _Capture(schemas.functional(op)), case.arg(DIFFERENTIATE) or list(named)
    takers = [
        x
        for name in wanted
        for x in leaves(named[name])
        if torch.is_tensor(x) and x.is_floating_point()
    ]
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        torch.default_generator.manual_seed(case.seed)
        takers = [x.requires_grad_() for x in takers]
        root = next(
            x
            for x in outputs_of(call(stated_op(case), named, device))
            if x is not None and x.requires_grad
        )
        upstream = Operand(FOLLOWS, tuple(root.shape))
        given = (
            torch.empty_like(root)
            if root.is_meta
            else make("", upstream, "normal", root.dtype, case.seed, 9)
        )
        with capture:
            torch.autograd.grad(root, takers, given, allow_unused=True)
    if capture.named is None:
        raise RuntimeError(f"the backward pass of {case.arg(BACKWARD_OF)} does not call it")
    names = dict(
        zip(schemas.parameters(schemas.functional(op)), schemas.parameters(op), strict=True)
    )
    return _as_saved_on_a_card({names[name]: value for name, value in capture.named.items()})


def _as_saved_on_a_card(named: Named) -> Named:
    """Where the CPU saves nothing: an embedding's bags, and a batch norm's running statistics."""
    if "offset2bag" in named and not named["offset2bag"].numel():
        offsets = named["offsets"]
        places = torch.arange(named["indices"].numel(), dtype=offsets.dtype, device=offsets.device)
        bags = torch.bucketize(places, offsets, right=True) - 1
        return named | {"offset2bag": bags.to(offsets.dtype)}
    if "save_invstd" not in named or named["train"] or named["running_var"] is None:
        return named
    invstd = (named["running_var"].double() + named["eps"]).rsqrt().to(named["save_invstd"].dtype)
    return named | {"save_mean": named["running_mean"].to(invstd, copy=True), "save_invstd": invstd}
