"""Measuring how much of a call's results a submitted solution computes with its own kernels.

Each aten op and each Triton launch is a step, whose weight is the element count of its largest
tensor. Only the steps that the results depend on count, so a kernel that is launched only for show
weighs nothing. Nor do steps that allocate, view, cast or copy, whether PyTorch or a kernel takes
them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ....devices.vendors.adapters import Adapter, Gpu
from ....inputs.bits import bits_of, exact_copy
from ....judging.checks.calls import describe
from ....judging.checks.guards import Allocations, Guarded, custom_op_key
from ....judging.checks.kernel_writes import is_dense
from ....judging.oracles.steps import UNWRITTEN
from ..messages import WorkSplit
from .dynamo import hidden_from_dynamo

# The aten ops that read no tensor's values, and those that only move values.
_CREATORS = {"zeros", "ones", "full", "arange", "scalar_tensor", "lift_fresh", "zero", "fill"}
_CREATORS |= {
    name for base in ("zeros", "ones", "full") for name in (f"{base}_like", f"new_{base}")
}
_CREATORS |= {"bernoulli", "uniform", "normal", "exponential"}
_COPIES = {"clone", "copy", "_to_copy", "cat", "stack", "constant_pad_nd", "repeat", "_unsafe_view"}
_MOST_COMPARED = 2**24  # about how many elements of a tensor are compared around a launch


@dataclass(eq=False, slots=True)
class _Step:
    """One op or launch, with the steps that wrote what it read, and its weight.

    The weight is in `own` for a launch, and in `pytorch` for an aten op. `copies_pytorch` marks a
    launch that only copied PyTorch's results. `follows_pytorch` marks a step that PyTorch computed,
    or whose values came from elsewhere, or that depends on such a step.
    """

    sources: Sequence["_Step"] = ()
    own: float = 0.0
    pytorch: float = 0.0
    copies_pytorch: bool = False
    follows_pytorch: bool = False

    def __post_init__(self) -> None:
        self.follows_pytorch |= bool(self.pytorch) or any(s.follows_pytorch for s in self.sources)


# Stands for whatever wrote memory without being watched, such as PyTorch in another thread.
_UNSEEN = _Step(follows_pytorch=True)


def _with_all_sources(last: Iterable[_Step]) -> set[_Step]:
    """Return these steps and all the steps that they depend on."""
    found, waiting = set[_Step](), list(last)
    while waiting:
        if (step := waiting.pop()) not in found:
            found.add(step)
            waiting += step.sources
    return found


def _key(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _tensors(tree: Any) -> list[torch.Tensor]:
    """Return the tensors among some arguments, and those behind Triton's tensor descriptors."""
    leaves = (x if torch.is_tensor(x) else getattr(x, "base", None) for x in tree_leaves(tree))
    return [leaf for leaf in leaves if is_dense(leaf)]


class WorkTracker(Allocations):
    """A dispatch mode that follows what each tensor was computed from.

    Its base class fills new tensors with `byte`, and surrounds them with bands that show stray
    writes.

    Parameters:
        before_op: Called with each aten op and its arguments, before the op runs.
        inputs_and_weights: The tensors that no step has computed.
        skips_kernels: Whether launches do nothing.
    """

    def __init__(
        self,
        adapter: Adapter,
        byte: int,
        before_op: Callable[[Any, Any], None],
        inputs_and_weights: Iterable[torch.Tensor],
        skips_kernels: bool,
    ) -> None:
        super().__init__(adapter.device, byte, before_op=before_op)
        self._adapter, self._skips_kernels = adapter, skips_kernels
        self._callers_stream = adapter.module.current_stream() if adapter.on_gpu else None
        self._writers = {_key(tensor): _Step() for tensor in inputs_and_weights}
        self.launches = 0
        self.launch_error: BaseException | None = None  # which the solution may have caught
        self.saw_graph_capture = False  # a CUDA graph's work is done later, and is not seen

    def _is_capturing(self) -> bool:
        is_capturing = self._adapter.on_gpu and self._adapter.module.is_current_stream_capturing()
        self.saw_graph_capture = self.saw_graph_capture or is_capturing
        return is_capturing

    def _writers_of(self, tensors: Iterable[torch.Tensor]) -> list[_Step]:
        """Return the step that last wrote the storage of each tensor that is not empty."""
        return [self._writers.get(_key(x), _UNSEEN) for x in tensors if x.numel()]

    def _note_write(self, tensor: torch.Tensor, step: _Step, is_whole: bool) -> None:
        """Record that `step` wrote the tensor. Earlier writers stay unless it wrote everything."""
        is_whole &= tensor.numel() * tensor.itemsize >= tensor.untyped_storage().nbytes()
        earlier = None if is_whole else self._writers.get(_key(tensor))
        self._writers[_key(tensor)] = _Step((step, earlier)) if earlier else step

    @hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an aten op, and record it as the step that wrote its results.

        Views and `empty` write nothing, and a custom op is seen through its own launches.
        """
        if self._is_capturing():
            return func(*args, **(kwargs or {}))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        name = func.overloadpacket.__name__.removesuffix("_")
        is_view = func.is_view and name != "lift_fresh"
        if is_view or name in UNWRITTEN or custom_op_key(func, args, self._device):
            return result
        outs = {parameter.name for parameter in func._schema.arguments if parameter.is_out}
        keywords = [value for key, value in (kwargs or {}).items() if key not in outs]
        positional = args[1:] if name == "copy" else args  # `copy_` does not read its destination
        read = _tensors([] if name in _CREATORS else [positional, keywords])
        written, computes = _tensors(result), name not in _CREATORS and name not in _COPIES
        weight = max((x.numel() for x in (*read, *written)), default=0) if computes else 0
        is_from_the_host = name == "lift_fresh"  # as by `torch.tensor` or `torch.from_numpy`
        step = _Step(self._writers_of(read), pytorch=weight, follows_pytorch=is_from_the_host)
        for tensor in written:
            self._note_write(tensor, step, is_whole=True)
        return result

    def around_launch(self, launch: Callable[[], Any], arguments: list[Any]) -> Any:
        """Make a launch, and see which of its tensors it changes."""
        if self._skips_kernels:
            self.launches += 1
            return None
        with _disable_current_modes():
            tensors = [] if self._is_capturing() else _tensors(arguments)
            before = [exact_copy(_sample(tensor)) for tensor in tensors]
            try:
                returned = launch()
            except Exception as error:
                self.launch_error = error
                raise
            self.launches += 1
            if tensors:
                self._note_launch(tensors, before)
                # Comparing the tensors has drained this side stream, which would hide a solution
                # that never waits for it. So the stream is made busy again.
                gpu = self._adapter
                if isinstance(gpu, Gpu) and gpu.module.current_stream() != self._callers_stream:
                    gpu.hold()
        return returned

    def _note_launch(self, tensors: list[torch.Tensor], before: list[torch.Tensor]) -> None:
        """Record a launch as a step, given samples of its tensors from `before` it ran.

        A tensor whose bits changed counts as written, and any other as read. The weight is scaled
        by the largest share of a tensor that changed.
        """
        counts = [
            (bits_of(_sample(x)) != bits_of(old)).sum().to(self._device)
            for x, old in zip(tensors, before, strict=True)
        ]
        pairs = zip(torch.stack(counts).tolist(), before, strict=True)
        changed = [count / max(old.numel(), 1) for count, old in pairs]
        written = [x for x, share in zip(tensors, changed, strict=True) if share]
        read = [x for x, share in zip(tensors, changed, strict=True) if not share]
        from_pytorch = [x for x in read if self._writers.get(_key(x), _UNSEEN).follows_pytorch]
        read = [x for x in read if _key(x) in self._writers]
        only_copies = all(any(_is_copy(x, source) for source in from_pytorch) for x in written)
        weight = 0 if only_copies else max(changed) * max(x.numel() for x in tensors)
        step = _Step(self._writers_of(read), own=weight, copies_pytorch=only_copies)
        for tensor in written:
            self._note_write(tensor, step, is_whole=False)

    def work_split(self, returned: Any, inputs: Sequence[Guarded]) -> WorkSplit:
        """Return what computed the results. Call this before `faults`.

        The base class's `faults` forgets the tensors, by which `saw_a_kernel` tells that something
        other than aten or a Triton launch, such as an extension, has written one.
        """
        steps = _with_all_sources(self._writers_of(_tensors(returned)))
        has_other_kernels = self.saw_graph_capture or (
            not self.launches and self.saw_a_kernel(returned, inputs)
        )
        return WorkSplit(
            sum(step.own for step in steps),
            sum(step.pytorch for step in steps),
            self.launches,
            any(step.copies_pytorch for step in steps),
            _UNSEEN in steps or has_other_kernels,
            describe(self.launch_error) if self.launch_error else "",
        )


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the elements that are compared before and after a launch."""
    if tensor.numel() <= _MOST_COMPARED or not tensor.is_contiguous():
        return tensor
    return tensor.view(-1)[:: 2 * (tensor.numel() // _MOST_COMPARED) + 1]


def _is_copy(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    """Return whether `tensor` holds the values of `source`. One-byte dtypes never count."""
    if tensor.numel() != source.numel() or min(tensor.itemsize, source.itemsize) == 1:
        return False
    return torch.equal(tensor.reshape(-1), source.reshape(-1).to(tensor.device, tensor.dtype))
