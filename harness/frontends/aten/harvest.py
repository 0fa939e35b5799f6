"""Recording examples of aten calls from the samples of OpInfo, PyTorch's own table of op tests.

Importing OpInfo freezes torch's backend flags, so this runs in a process of its own.
"""

import collections
import contextlib
import itertools
import random
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._pytree import tree_leaves

from ...judging.oracles.trace import QuietMode
from ...model.case import Case
from ..tracer.harness_capture.call_log import describe
from . import schemas
from .families import why_left_out
from .observed import case_of
from .operands import BACKWARD_OF, DIFFERENTIATE, forward_op, leaves_of, operands, parse_operand

_MAX_SAMPLES_READ = 120  # of one OpInfo
_MAX_SAMPLES_RUN = 20  # spread evenly over those
_MAX_EXAMPLES = 40  # of one overload
_DTYPES = (torch.float32, torch.int64, torch.bool)


def features(case: Case) -> set[Any]:
    """Return the facts that tell calls of an overload apart, such as each tensor's rank."""
    facts: set[Any] = {("forward", case.arg(BACKWARD_OF))}
    for name, _, value in leaves_of(case):
        # A case holds a tensor as text, such as `T[4,5]`.
        if tensor := parse_operand(value):
            facts.add((name, tensor.dtype, len(tensor.shape)))
        else:
            is_number = type(value) is float or (type(value) is int and not -2 <= value <= 3)
            facts.add((name, "a number" if is_number else value))
    names = schemas.parameters(forward_op(case))
    return facts | {(name, None) for name in names if case.arg(name) is None}


class _Recorder(QuietMode):
    """Keeps one example of each overload for each set of `features` that it is called with.

    A call with a dim of size 0, or of size 1, counts as a further example.
    """

    def __init__(self) -> None:
        super().__init__()
        self.examples: dict[str, dict[Any, Case]] = collections.defaultdict(dict)
        self._forwards: dict[int, Case] = {}  # by the number of their node in autograd's graph
        self._is_wanted: dict[Any, bool] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self._is_wanted:
            is_aten = func.namespace == "aten"
            self._is_wanted[func] = is_aten and not why_left_out(schemas.name_of(func))
        if self._is_wanted[func]:
            self._keep_example(func, schemas.by_name(func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _keep_example(self, op: Any, named_args: dict[str, Any]) -> None:
        """Keep the call as an example of its op, linking a backward op to its forward call.

        A backward op's example has the forward call's arguments, the forward op's name as
        `BACKWARD_OF`, and the inputs that require grad as `DIFFERENTIATE`. It is dropped if that
        call was not seen.
        """
        name, node = schemas.name_of(op), torch._C._current_autograd_node()
        examples, case = self.examples[name], None
        requiring_grad = [
            argument
            for argument, value in named_args.items()
            if any(getattr(leaf, "requires_grad", False) for leaf in pytree.tree_leaves(value))
        ]
        if "backward" in name:
            if forward := node and self._forwards.get(node._sequence_nr()):
                case = forward.replace(op=name).with_args(**{BACKWARD_OF: forward.op})
        elif requiring_grad or len(examples) < _MAX_EXAMPLES:
            case = case_of(op, {key: describe(value) for key, value in named_args.items()})
            if case and requiring_grad and not node and not op._schema.is_mutable:
                forward = case.with_args(**{DIFFERENTIATE: requiring_grad})
                self._forwards.setdefault(torch.autograd._get_sequence_nr() - 1, forward)
        if case and len(examples) < _MAX_EXAMPLES:
            smallest = min([2, *(n for tensor in operands(case).values() for n in tensor.shape)])
            examples.setdefault((frozenset(features(case)), smallest), case)


def _samples(info: Any, dtype: torch.dtype) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """Yield the arguments of some of an OpInfo's samples."""
    samples: list[Any] = []
    with contextlib.suppress(Exception):
        requires_grad = dtype.is_floating_point and info.supports_autograd
        made = info.sample_inputs("cpu", dtype, requires_grad=requires_grad, set_seed=False)
        samples.extend(itertools.islice(made, _MAX_SAMPLES_READ))
    for sample in samples[:: len(samples) // _MAX_SAMPLES_RUN + 1]:
        yield [sample.input, *sample.args], sample.kwargs


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _run(info: Any, recorder: _Recorder) -> None:
    """Run each variant of an OpInfo on its samples, and then its backward pass."""
    dtype = next((each for each in _DTYPES if each in info.supported_dtypes("cpu")), None)
    variants = [info.op, *(alias.op for alias in info.aliases), info.operator_variant]
    variants += [info.inplace_variant, info.inplace_operator_variant]
    torch.manual_seed(0)
    random.seed(0)  # some samples draw their numbers from Python's generator
    for args, kwargs in _samples(info, dtype) if dtype else ():
        for variant in filter(None, variants):
            # In inference mode a composite op is seen whole, and not as the ops that make it up.
            with contextlib.suppress(Exception), torch.inference_mode():
                copied_args, copied_kwargs = pytree.tree_map_only(
                    torch.Tensor, _copy, (args, kwargs)
                )
                with recorder:
                    variant(*copied_args, **copied_kwargs)
        with contextlib.suppress(Exception), recorder:
            results = tree_leaves(info.op(*args, **kwargs))
            if outputs := [x for x in results if torch.is_tensor(x) and x.requires_grad]:
                outputs[0].backward(torch.ones_like(outputs[0]))


def _stand_in_op_infos() -> list[Any]:
    """Return stand-ins for OpInfos of common ops that no real one dispatches on the CPU."""

    def stand_in(op: Any, *samples: Any) -> Any:
        """Return an `OpInfo` with these samples. A leading tuple is a random tensor's shape."""

        def sample_inputs(*_: Any, **__: Any) -> Iterator[Any]:
            for first, *rest in samples:
                first = torch.rand(first, requires_grad=True) if isinstance(first, tuple) else first
                yield SimpleNamespace(input=first, args=rest, kwargs={})

        variants = dict.fromkeys(
            ("operator_variant", "inplace_variant", "inplace_operator_variant")
        )
        attributes = {
            "supported_dtypes": lambda _: _DTYPES,
            "supports_autograd": True,
            "aliases": (),
        }
        return SimpleNamespace(op=op, sample_inputs=sample_inputs, **variants, **attributes)

    aten, shape = torch.ops.aten, (4, 6)
    return [
        stand_in(torch.native_dropout, (shape, 0.3, True), (shape, 0.5, False)),
        stand_in(torch.rand_like, (shape,)),
        stand_in(torch.randperm, (7,)),
        stand_in(torch._weight_norm_interface, (shape, torch.rand(4, 1, requires_grad=True), 0)),
        stand_in(aten._upsample_bicubic2d_aa.default, ((2, 3, 8, 9), [5, 6], False)),
        stand_in(aten._index_put_impl_.default, (shape, [torch.tensor([0, 2])], torch.rand(2, 6))),
        stand_in(
            lambda x, *rest: x.scatter(*rest, x, reduce="add"), (shape, 1, torch.ones(shape).long())
        ),
    ]


def op_infos() -> list[Any]:
    """Return the OpInfos to take samples from, including stand-ins for ops that have none."""
    from torch.testing._internal.common_methods_invocations import op_db

    return [
        info for info in op_db if not info.name.startswith(("fft.", "sparse.", "_refs"))
    ] + _stand_in_op_infos()


def examples_in(infos: list[Any]) -> dict[str, list[Case]]:
    """Return the examples of each overload that these OpInfos dispatch."""
    recorder = _Recorder()
    for info in infos:
        _run(info, recorder)
    return {name: list(cases.values()) for name, cases in recorder.examples.items() if cases}
