"""A reference as a list of aten steps, each simple enough for its rounding to be known."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from ...inputs.call import leaves, map_leaves
from .decompositions import decomposition_of
from .oracle import Results


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor of the trace."""

    index: int


@dataclass(eq=False)
class Step:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[int | None]  # a slot for each leaf of its result that is a tensor
    last_uses: list[int] = field(default_factory=list)  # slots that no later step needs

    @functools.cached_property
    def name(self) -> str:
        """The same for an op and its in-place form."""
        return self.op.overloadpacket.__name__.removesuffix("_")

    @functools.cached_property
    def operands(self) -> list[int]:
        return [leaf.index for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Slot)]

    @functools.cached_property
    def in_place(self) -> bool:
        return self.op.overloadpacket.__name__.endswith("_") and self.op._schema.is_mutable

    @functools.cached_property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags

    def argument(self, name: str, default: Any = None) -> Any:
        for place, declared in enumerate(self.op._schema.arguments):
            if declared.name == name:
                fallback = declared.default_value if declared.has_default_value() else default
                return (
                    self.args[place] if place < len(self.args) else self.kwargs.get(name, fallback)
                )
        return default


@dataclass(frozen=True)
class Form:
    """A tensor as the reference itself had it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage: int  # the first slot that had this memory


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)  # by slot
    given: dict[int, torch.Tensor] = field(default_factory=dict)  # inputs, then constants
    inputs: int = 0  # the first slots
    results: dict[str, int] = field(default_factory=dict)

    @property
    def random_steps(self) -> list[Step]:
        return [step for step in self.steps if step.is_random]


class QuietMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call spends seconds importing it


class _Recorder(QuietMode):
    """Knows a tensor by its place in memory, since autograd hands back other objects."""

    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace()
        self._slots: dict[Any, int] = {}
        self._storages: dict[StorageWeakRef, int] = {}
        self.numbers: dict[Any, int] = {}  # that `item` gave, and from which slot

    def _key(self, tensor: torch.Tensor) -> Any:
        place = (
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.is_conj(),
        )
        return StorageWeakRef(tensor.untyped_storage()), place

    def add(self, tensor: torch.Tensor) -> int:
        slot, key = len(self.trace.forms), self._key(tensor)
        storage = self._storages.setdefault(key[0], slot)
        self.trace.forms.append(Form(tensor.dtype, tuple(tensor.shape), tensor.stride(), storage))
        self._slots[key] = slot
        return slot

    def slot_of(self, tensor: torch.Tensor) -> int:
        if (slot := self._slots.get(self._key(tensor))) is None:
            self.trace.given[slot := self.add(tensor)] = tensor.detach().clone()
        return slot

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if decomposition := decomposition_of(func):
            with self, contextlib.suppress(ZeroDivisionError):  # of a mean over no elements
                if (result := decomposition(*args, **kwargs)) is not NotImplemented:
                    return result
        marked = map_leaves(
            lambda leaf: Slot(self.slot_of(leaf)) if isinstance(leaf, torch.Tensor) else leaf,
            (args, kwargs),
        )
        result = func(*args, **kwargs)
        if func is torch.ops.aten._local_scalar_dense.default:
            self.numbers[result] = marked[0][0].index
        outputs = [self.add(t) if isinstance(t, torch.Tensor) else None for t in outputs_of(result)]
        if func._schema.is_mutable or any(slot is not None for slot in outputs):
            self.trace.steps.append(Step(func, marked[0], marked[1], outputs))
        return result


def outputs_of(result: Any) -> list[Any]:
    if not isinstance(result, tuple | list):
        return [result]
    return [leaf for branch in result for leaf in outputs_of(branch)]


def record(reference: Callable[[list[torch.Tensor]], Results], values: Sequence[Any]) -> Trace:
    """Run `reference` once, in its own dtypes, on contiguous copies of `values`."""
    recorder = _Recorder()
    trace = recorder.trace
    tensors = [value.clone(memory_format=torch.contiguous_format) for value in values]
    for tensor, value in zip(tensors, values, strict=True):
        trace.given[recorder.add(tensor)] = value
    trace.inputs = len(tensors)
    with sdpa_kernel(SDPBackend.MATH), recorder:
        results = reference(tensors)
    for name, leaf in results.items():
        if isinstance(leaf, int | float):
            known = recorder.numbers.get(leaf)
            trace.results[name] = recorder.slot_of(torch.tensor(leaf)) if known is None else known
        elif isinstance(leaf, torch.Tensor):
            trace.results[name] = recorder.slot_of(leaf)
    seen = set(trace.results.values())
    for step in reversed(trace.steps):
        touched = {*step.operands, *(slot for slot in step.outputs if slot is not None)}
        step.last_uses = list(touched - seen)
        seen |= touched
    return trace
