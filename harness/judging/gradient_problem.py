"""A forward and a backward pass as one call, whose results are those of both.

The gradients that the backward pass is given are inputs of that call, with layouts of their own.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..inputs.call import Call, TensorArg
from ..inputs.distributions import make_values
from ..inputs.layouts import place
from .contract import Contract, Effects, Form
from .oracles.bound import RESULT
from .problem import CPU, META, Function, Problem

_CPU_WORK = 2**22


class NoBackwardError(Exception):
    """Autograd does not see the function."""


class GradientProblem(Problem):
    @functools.cached_property
    def forward(self) -> Problem:
        layouts = self.case.layouts[: len(self.spec.inputs.call(self.case).tensors)]
        return self.replace(scenario="", layouts=layouts)

    @functools.cached_property
    def _graph(self) -> tuple[list[int], list[str]]:
        """The inputs that the reference gives a gradient, and the results that it has one for."""
        args = self.forward.call.tensors
        floats = [at for at, a in enumerate(args) if a.differentiable and _takes_gradient(a.dtype)]
        if self.forward.contract.raises:
            return [], []
        large = self.spec.inputs.work(self.case) > _CPU_WORK
        for device in (META, self.adapter.device) if large else (CPU, self.adapter.device):
            # Some arguments, such as a loss's class weights, may not ask for a gradient.
            if found := self._graph_of(floats, device):
                return found
            willing = [at for at in floats if self._graph_of([at], device)]
            if found := self._graph_of(willing, device):
                return found
        return [], []

    def _graph_of(self, takers: list[int], device: Any) -> tuple[list[int], list[str]] | None:
        inputs = self.forward.tensors(device, "contiguous")
        with contextlib.suppress(RuntimeError), torch.random.fork_rng(devices=[]):
            leaves, results = self.forward_pass(self.spec.reference, inputs, takers)
            roots = {n: x for n, x in results.items() if torch.is_tensor(x) and x.requires_grad}
            if roots:
                upstream = [torch.ones_like(root) for root in roots.values()]
                found = torch.autograd.grad(
                    list(roots.values()), leaves, upstream, allow_unused=True
                )
                if used := [at for at, g in zip(takers, found, strict=True) if g is not None]:
                    return used, list(roots)
        return None

    @property
    def takers(self) -> list[int]:
        return self._graph[0]

    @property
    def slopes(self) -> list[tuple[str, int]]:
        """Each gradient's name, and the place of its input."""
        args = self.forward.call.tensors
        return [(f"the gradient of {args[at].name}", at) for at in self.takers]

    @property
    def upstream(self) -> list[tuple[str, int]]:
        """Each differentiable result's name, and the place of the gradient that it is given."""
        return [
            (name, at) for at, name in enumerate(self._graph[1], len(self.forward.call.tensors))
        ]

    @functools.cached_property
    def call(self) -> Call:
        given = []
        for name, at in self.upstream:
            form, label = self.forward.forms[name], f"grad_output of {name}"
            described = (str(form.dtype).removeprefix("torch."), self.case.layout(at))
            label = "grad_output" if name == RESULT else label
            given.append(TensorArg(label, form.shape, *described, self.spec.upstream_values))
        forward = self.forward.call
        args = (forward.args, dict(forward.kwargs), given)
        return Call(forward.op, args, {}, self.case.seed, self.case.scenario)

    @functools.cached_property
    def values(self) -> list[torch.Tensor]:
        values, device = list(self.forward.values), self.adapter.reference_device
        for turn, arg in enumerate(self.call.tensors[len(values) :]):
            # With an input's seed they would follow it, and a normalising op would cancel them.
            dtype, seed = getattr(torch, arg.dtype), self.case.seed + 500 + turn
            made = make_values(arg.values, arg.shape, (), dtype, seed, device)
            values.append(place(arg.shape, arg.layout).fitted(made))
        return values

    @functools.cached_property
    def contract(self) -> Contract:
        if self.forward.contract.raises:
            return self.forward.contract
        if not self.takers:
            return Contract(raises=NoBackwardError, message="the reference has none")
        # An input that takes a gradient is changed in a copy, since a leaf cannot be.
        changes = tuple(at for at in self.forward.contract.effects.changes if at not in self.takers)
        return Contract(effects=Effects(changes), may_raise=self.forward.contract.may_raise)

    def forward_pass(
        self, function: Function, inputs: Sequence[torch.Tensor], takers: Sequence[int]
    ) -> tuple[list[torch.Tensor], dict[str, Any]]:
        tensors, changes = list(inputs), self.forward.contract.effects.changes
        leaves = [inputs[at].detach().requires_grad_() for at in takers]
        with torch.enable_grad():
            for at, leaf in zip(takers, leaves, strict=True):
                tensors[at] = leaf.clone() if at in changes else leaf
            returned = self.forward.bind(function, tensors)()
        return leaves, self.forward.results(returned, tensors)

    def bind(self, function: Function, tensors: Sequence[Any], generator: Any = None) -> Function:
        inputs = tensors[: len(self.forward.call.tensors)]

        def both_passes() -> Any:
            leaves, results = self.forward_pass(function, inputs, self.takers)
            roots = [
                (results[name], tensors[at])
                for name, at in self.upstream
                if torch.is_tensor(results.get(name)) and results[name].requires_grad
            ]
            if not roots:
                raise NoBackwardError
            ends, given = zip(*roots, strict=True)
            gradients = torch.autograd.grad(ends, leaves, given, materialize_grads=True)
            names = (name for name, _ in self.slopes)
            plain = {n: x.detach() if torch.is_tensor(x) else x for n, x in results.items()}
            return plain | dict(zip(names, gradients, strict=True))

        return both_passes

    def results(self, returned: Any, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        return returned

    @functools.cached_property
    def forms(self) -> dict[str, Form]:
        args = self.forward.call.tensors
        slopes = {n: Form(args[at].shape, getattr(torch, args[at].dtype)) for n, at in self.slopes}
        return self.forward.forms | slopes


def _takes_gradient(dtype: str) -> bool:
    return "float" in dtype and "float8" not in dtype
