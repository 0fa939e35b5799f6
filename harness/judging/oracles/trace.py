"""Records a PyTorch reference as a trace: a list of steps, each of which is one aten call.

Fused ops are decomposed, so that each step is simple enough for its rounding to be known. Steps
refer to tensors by id.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .decompositions import decomposition_of
from .oracle import Results

Reference = Callable[[list[torch.Tensor]], Results]
# Given a `topk` or a `sort` and its operand, returns the indices to pick, or None for aten's own.
Chooser = Callable[["Step", torch.Tensor], torch.Tensor | None]


@dataclass(frozen=True, slots=True)
class TensorRef:
    """Stands for a tensor in a step's arguments. A trace numbers its tensors as they appear."""

    tensor_id: int


def _mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    """Do as `tree_map` on the arguments of an aten op, in a tenth of its time."""
    if isinstance(value, list | tuple):
        items = [_mapped(convert, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: _mapped(convert, item) for name, item in value.items()}
    return convert(value)


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments that an op writes, such as `out` or the `self` of `add_`, flattened."""
    # `record_stream` is declared as a write, but changes no element.
    if not op._schema.is_mutable or op is torch.ops.aten.record_stream.default:
        return []
    written = [
        args[index] if index < len(args) else kwargs.get(parameter.name)
        for index, parameter in enumerate(op._schema.arguments)
        if parameter.alias_info and parameter.alias_info.is_write
    ]
    return [leaf for leaf in tree_leaves(written) if leaf is not None]


def all_outputs(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> list[Any]:
    """Return the leaves of an op's `result`, and then each other tensor that the op has written."""
    returned = tree_leaves(result) if op._schema.returns else []
    written = written_arguments(op, args, kwargs)
    return returned + [x for x in written if not any(x is leaf for leaf in returned)]


@dataclass(eq=False)
class Step:
    """One call of an aten op.

    If `x` has id 0, `x * 2` is `Step(aten.mul.Tensor, (TensorRef(0), 2), {}, outputs=[1])`.
    """

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[int | None]  # the id of each of `all_outputs`, or None if it is not a tensor
    last_uses: list[int] = field(default_factory=list)  # ids that no later step needs
    picked: torch.Tensor | None = None  # the indices that a `topk` or a `sort` gave

    @functools.cached_property
    def name(self) -> str:
        """The op's name, without the underscore of an in-place form."""
        return self.op.overloadpacket.__name__.removesuffix("_")

    @functools.cached_property
    def operands(self) -> list[int]:
        """The ids of the tensor arguments, in order."""
        leaves: list[Any] = []
        self.map_arguments(leaves.append)
        return [leaf.tensor_id for leaf in leaves if isinstance(leaf, TensorRef)]

    @functools.cached_property
    def _positions_of_tensors(self) -> list[int]:
        """The positions of the arguments that are tensors, or lists with a tensor."""
        items = (arg if isinstance(arg, list | tuple) else [arg] for arg in self.args)
        return [position for position, each in enumerate(items) if TensorRef in map(type, each)]

    @functools.cached_property
    def in_place(self) -> bool:
        return self.op.overloadpacket.__name__.endswith("_") and self.op._schema.is_mutable

    @functools.cached_property
    def written(self) -> set[int]:
        """The ids of the operands that the op writes."""
        return {ref.tensor_id for ref in written_arguments(self.op, self.args, self.kwargs)}

    @functools.cached_property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags

    def map_arguments(self, convert: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
        """Return the positional and keyword arguments, with `convert` applied to each leaf."""
        return _mapped(convert, self.args), _mapped(convert, self.kwargs)

    def with_tensors(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensor_with_id: Callable[[int], torch.Tensor],
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments that `map_arguments` gave, with a tensor for each `TensorRef`."""

        def fill(leaf: Any) -> Any:
            return tensor_with_id(leaf.tensor_id) if type(leaf) is TensorRef else leaf

        args = list(args)
        for position in self._positions_of_tensors:
            arg = args[position]
            args[position] = (
                tensor_with_id(arg.tensor_id) if type(arg) is TensorRef else _mapped(fill, arg)
            )
        return args, _mapped(fill, kwargs) if kwargs else {}

    def argument(self, name: str, default: Any = None) -> Any:
        """Return the argument of this name, or else the schema's default, or else `default`."""
        for index, declared in enumerate(self.op._schema.arguments):
            if declared.name != name:
                continue
            if index < len(self.args):
                return self.args[index]
            if declared.has_default_value():
                default = declared.default_value
            return self.kwargs.get(name, default)
        return default


@dataclass(frozen=True)
class TensorInfo:
    """The dtype and layout that a tensor had when the reference was recorded."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage: int  # the first id that used the same memory


@dataclass
class Trace:
    """One run of a reference: its steps, and the tensors that flow between them."""

    steps: list[Step] = field(default_factory=list)
    tensors: list[TensorInfo] = field(default_factory=list)  # by tensor id
    initial: dict[int, torch.Tensor] = field(default_factory=dict)  # inputs and constants, by id
    input_count: int = 0  # the inputs take the first ids
    results: dict[str, int] = field(default_factory=dict)  # the id of each result, by name

    @property
    def random_steps(self) -> list[Step]:
        return [step for step in self.steps if step.is_random]

    def outputs(self, step: Step) -> list[TensorInfo]:
        return [self.tensors[tensor_id] for tensor_id in step.outputs if tensor_id is not None]

    def first_output(self, step: Step) -> TensorInfo:
        return self.tensors[step.outputs[0] or 0]


class QuietMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which would cost its first call seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that is, do not wrap `__torch_dispatch__` in `torch._dynamo.disable`


class _SeededOps(QuietMode):
    """A mode that notes whether any op that can draw random numbers is called."""

    were_called = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.were_called |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **(kwargs or {}))


def draws_numbers(reference: Reference, values: Sequence[torch.Tensor]) -> bool:
    """Return whether the reference draws random numbers on these inputs.

    It is traced only if it calls an op that can draw, since such an op may not, as dropout with
    p=0.
    """
    with sdpa_kernel(SDPBackend.MATH), _SeededOps() as seeded:
        reference([value.clone(memory_format=torch.contiguous_format) for value in values])
    return seeded.were_called and bool(record(reference, values).random_steps)


class _TraceRecorder(QuietMode):
    """Builds a trace. It identifies a tensor by its memory, since autograd makes new objects."""

    def __init__(self, choose: Chooser | None) -> None:
        super().__init__()
        self.trace, self._choose = Trace(), choose
        self.item_ids: dict[Any, int] = {}  # for each number that `item()` gave, its tensor
        self._ids: dict[Any, int] = {}
        self._storages: dict[StorageWeakRef, int] = {}

    def _key(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """Return what identifies a tensor: its storage, and how it views that storage."""
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return StorageWeakRef(tensor.untyped_storage()), layout, tensor.dtype, tensor.is_conj()

    def add(self, tensor: torch.Tensor) -> int:
        """Give `tensor` a new id, and return the id."""
        tensor_id, key = len(self.trace.tensors), self._key(tensor)
        storage = self._storages.setdefault(key[0], tensor_id)
        info = TensorInfo(tensor.dtype, tuple(tensor.shape), tensor.stride(), storage)
        self.trace.tensors.append(info)
        self._ids[key] = tensor_id
        return tensor_id

    def id_of(self, tensor: torch.Tensor) -> int:
        """Return the id of `tensor`. One that no step has made is recorded as a constant."""
        tensor_id = self._ids.get(self._key(tensor))
        if tensor_id is None:
            tensor_id = self.add(tensor)
            self.trace.initial[tensor_id] = tensor.detach().clone()
        return tensor_id

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an op, decomposed if possible, and record it as a step of the trace.

        An op that neither returns nor writes a tensor gets no step. What a `topk` or a `sort` picks
        is kept in its step, after any `Chooser` has replaced it.
        """
        kwargs = kwargs or {}
        if decomposition := decomposition_of(func):
            with self, contextlib.suppress(ZeroDivisionError):  # from a mean over no elements
                if (result := decomposition(*args, **kwargs)) is not NotImplemented:
                    return result
        step_args, step_kwargs = _mapped(
            lambda x: TensorRef(self.id_of(x)) if isinstance(x, torch.Tensor) else x, (args, kwargs)
        )
        result = func(*args, **kwargs)
        if func.is_view and torch.is_tensor(result) and self._key(result) == self._key(args[0]):
            return result  # a view that changes nothing, as `detach` gives, needs no step
        if func is torch.ops.aten._local_scalar_dense.default:
            self.item_ids[result] = step_args[0].tensor_id
        leaves = all_outputs(func, args, kwargs, result)
        outputs = [self.add(x) if torch.is_tensor(x) else None for x in leaves]
        step = Step(func, step_args, step_kwargs, outputs)
        if func._schema.is_mutable or any(tensor_id is not None for tensor_id in outputs):
            self.trace.steps.append(step)
        if step.name in ("topk", "sort") and len(outputs) == 2 and args[0].dim():
            if self._choose and (indices := self._choose(step, args[0])) is not None:
                result[0].copy_(args[0].gather(step.argument("dim", -1), indices))
                result[1].copy_(indices)
            step.picked = result[1].clone()
        return result


def record(
    reference: Reference, values: Sequence[torch.Tensor], choose: Chooser | None = None
) -> Trace:
    """Run `reference` once on contiguous copies of `values`, in their dtypes, and trace it.

    `choose`, if given, decides what each `topk` and `sort` picks.
    """
    recorder = _TraceRecorder(choose)
    trace = recorder.trace
    inputs = [value.clone(memory_format=torch.contiguous_format) for value in values]
    for tensor, value in zip(inputs, values, strict=True):
        trace.initial[recorder.add(tensor)] = value
    trace.input_count = len(inputs)
    with sdpa_kernel(SDPBackend.MATH), recorder:
        results = reference(inputs)
    for name, result in results.items():
        if isinstance(result, torch.Tensor):
            trace.results[name] = recorder.id_of(result)
        elif isinstance(result, int | float):
            tensor_id = recorder.item_ids.get(result)
            trace.results[name] = (
                recorder.id_of(torch.tensor(result)) if tensor_id is None else tensor_id
            )
    needed_later = set(trace.results.values())
    for step in reversed(trace.steps):
        used = {*step.operands, *(tensor_id for tensor_id in step.outputs if tensor_id is not None)}
        step.last_uses = list(used - needed_later)
        needed_later |= used
    return trace
