"""Examples of aten calls: all that OpInfo's samples dispatch, in place and backward too.

Importing OpInfo freezes torch's backend flags, so this runs in a process of its own.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ...inputs.call import leaves, map_leaves
from ...judging.oracles.trace import QuietMode, outputs_of
from ...model.case import Case
from . import schemas
from .families import why_left_out
from .operands import BACKWARD_OF, DIFFERENTIATE, case_of, described, leaves_of, operand

_SAMPLES, _DRAWN, _KEPT = 20, 120, 40
_DTYPES = (torch.float32, torch.int64, torch.bool)


def features(case: Case) -> set[Any]:
    """What tells one form of a call from another."""
    found: set[Any] = {("forward", case.arg(BACKWARD_OF))}
    for name, _, value in leaves_of(case):
        if own := operand(value):
            found.add((name, own.dtype, len(own.shape)))
        else:
            is_number = type(value) in (int, float) and not -2 <= value <= 3
            found.add((name, "a number" if is_number or type(value) is float else value))
    given = {name for name, _ in case.args}
    return found | {
        (name, None)
        for name in schemas.parameters(schemas.overload(case.arg(BACKWARD_OF) or case.op))
        if name not in given
    }


class _Recorder(QuietMode):
    def __init__(self) -> None:
        super().__init__()
        self.examples: dict[str, dict[Any, Case]] = collections.defaultdict(dict)
        self._forwards: dict[int, Case] = {}  # by the number of their node in autograd's graph
        self._wanted: dict[Any, bool] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self._wanted:
            self._wanted[func] = func.namespace == "aten" and not why_left_out(
                schemas.name_of(func)
            )
        if self._wanted[func]:
            self._note(func, schemas.by_name(func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _note(self, op: Any, named: dict[str, Any]) -> None:
        name, node = schemas.name_of(op), torch._C._current_autograd_node()
        takers = [
            n
            for n, x in named.items()
            if any(getattr(t, "requires_grad", False) for t in leaves(x))
        ]
        if "backward" in name:
            forward = node and self._forwards.get(node._sequence_nr())
            case = forward and forward.replace(op=name).with_args(**{BACKWARD_OF: forward.op})
        elif takers or len(self.examples[name]) < _KEPT:
            case = case_of(
                op, map_leaves(lambda x: described(x) if torch.is_tensor(x) else x, named)
            )
            if case and takers and not node and not op._schema.is_mutable:
                forward = case.with_args(**{DIFFERENTIATE: takers})
                self._forwards.setdefault(torch.autograd._get_sequence_nr() - 1, forward)
        else:
            return
        if case and len(self.examples[name]) < _KEPT:
            least = min(
                (n for x in (operand(v) for _, _, v in leaves_of(case)) if x for n in x.shape),
                default=2,
            )
            self.examples[name].setdefault((frozenset(features(case)), min(least, 2)), case)


def _samples(info: Any, dtype: torch.dtype) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    drawn: list[Any] = []
    with contextlib.suppress(Exception):
        grad = dtype.is_floating_point and info.supports_autograd
        drawn.extend(
            itertools.islice(
                info.sample_inputs("cpu", dtype, requires_grad=grad, set_seed=False), _DRAWN
            )
        )
    for sample in drawn[:: len(drawn) // _SAMPLES + 1]:
        yield [sample.input, *sample.args], sample.kwargs


def _copy(leaf: Any) -> Any:
    return leaf.detach().clone() if torch.is_tensor(leaf) else leaf


def _run(info: Any, recorder: _Recorder) -> None:
    dtype = next((each for each in _DTYPES if each in info.supported_dtypes("cpu")), None)
    variants = [info.op, *(alias.op for alias in info.aliases), info.operator_variant]
    variants += [info.inplace_variant, info.inplace_operator_variant]
    torch.manual_seed(0)
    for args, kwargs in _samples(info, dtype) if dtype else ():
        for variant in filter(None, variants):
            # In this mode a composite op is seen whole, and not as the ops that it is made of.
            with contextlib.suppress(Exception), torch.inference_mode():
                own, named = map_leaves(_copy, (args, kwargs))
                with recorder:
                    variant(*own, **named)
        with contextlib.suppress(Exception), recorder:
            results = outputs_of(info.op(*args, **kwargs))
            if roots := [x for x in results if torch.is_tensor(x) and x.requires_grad]:
                roots[0].backward(torch.ones_like(roots[0]))


def _more() -> list[Any]:
    """Common ops that no sample of OpInfo dispatches on the CPU."""

    def entry(op: Any, *samples: Any) -> Any:
        def sample_inputs(*_: Any, **__: Any) -> Iterator[Any]:
            for first, *rest in samples:
                first = torch.rand(first, requires_grad=True) if isinstance(first, tuple) else first
                yield SimpleNamespace(input=first, args=rest, kwargs={})

        variants = dict.fromkeys(
            ("operator_variant", "inplace_variant", "inplace_operator_variant")
        )
        facts = {"supported_dtypes": lambda _: _DTYPES, "supports_autograd": True, "aliases": ()}
        return SimpleNamespace(op=op, sample_inputs=sample_inputs, **variants, **facts)

    aten, table = torch.ops.aten, (4, 6)
    return [
        entry(torch.native_dropout, (table, 0.3, True), (table, 0.5, False)),
        entry(torch.rand_like, (table,)),
        entry(torch.randperm, (7,)),
        entry(torch._weight_norm_interface, (table, torch.rand(4, 1, requires_grad=True), 0)),
        entry(aten._upsample_bicubic2d_aa.default, ((2, 3, 8, 9), [5, 6], False)),
        entry(aten._index_put_impl_.default, (table, [torch.tensor([0, 2])], torch.rand(2, 6))),
        entry(
            lambda x, *rest: x.scatter(*rest, x, reduce="add"), (table, 1, torch.ones(table).long())
        ),
    ]


def op_infos() -> list[Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return [
        info for info in op_db if not info.name.startswith(("fft.", "sparse.", "_refs"))
    ] + _more()


def examples_in(infos: list[Any]) -> dict[str, list[Case]]:
    recorder = _Recorder()
    for info in infos:
        _run(info, recorder)
    return {name: list(own.values()) for name, own in recorder.examples.items() if own}
