"""A forward and a backward pass as one call, whose results are those of both.

The gradients that the backward pass is given are inputs of that call, with layouts of their own.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..inputs.call import Call, TensorArg
from ..inputs.distributions import make_values
from ..inputs.layouts import place
from ..model.faults import GRADIENT_OF
from .contract import Contract, Effects, ResultType
from .oracles.bound import RESULT
from .prepared_case import CPU, META, Function, PreparedCase

# If the reference computes more terms than this, its autograd graph is taken from meta tensors.
_MAX_CPU_WORK = 2**22


class NoBackwardError(Exception):
    """No result of the function requires grad, so autograd does not see it."""


class PreparedGradientCase(PreparedCase):
    """A case whose call is a forward pass and then a backward pass."""

    @functools.cached_property
    def forward(self) -> PreparedCase:
        """Return the prepared case of the forward pass alone."""
        layouts = self.case.layouts[: len(self.spec.inputs.call(self.case).tensors)]
        return self.replace(scenario="", layouts=layouts)

    @functools.cached_property
    def _graph(self) -> tuple[list[int], list[str]]:
        """Return the indices of the inputs that get a gradient, and the differentiable results.

        The reference is tried on the CPU, or on meta tensors if it is large, and then on the
        device. Both lists are empty if it cannot be differentiated on either.
        """
        args = self.forward.call.tensors
        float_inputs = [
            index for index, a in enumerate(args) if a.differentiable and _can_require_grad(a.dtype)
        ]
        if self.forward.contract.raises:
            return [], []
        large = self.spec.inputs.work(self.case) > _MAX_CPU_WORK
        for device in (META, self.adapter.device) if large else (CPU, self.adapter.device):
            # Some arguments, such as a loss's class weights, make torch raise if they require grad.
            if graph := self._graph_of(float_inputs, device):
                return graph
            differentiable = [index for index in float_inputs if self._graph_of([index], device)]
            if graph := self._graph_of(differentiable, device):
                return graph
        return [], []

    def _graph_of(
        self, requiring_grad: list[int], device: Any
    ) -> tuple[list[int], list[str]] | None:
        """Return the inputs that get a gradient, and the names of the differentiable results.

        The reference runs on `device`, and only the inputs at the indices `requiring_grad` require
        grad. Return None if it raises, or if none of them gets a gradient.
        """
        inputs = self.forward.tensors(device, "contiguous")
        with contextlib.suppress(RuntimeError), torch.random.fork_rng(devices=[]):
            leaves, results = self.forward_pass(self.spec.reference, inputs, requiring_grad)
            outputs = {n: x for n, x in results.items() if torch.is_tensor(x) and x.requires_grad}
            if outputs:
                grad_outputs = [torch.ones_like(output) for output in outputs.values()]
                gradients = torch.autograd.grad(
                    list(outputs.values()), leaves, grad_outputs, allow_unused=True
                )
                pairs = zip(requiring_grad, gradients, strict=True)
                if used := [index for index, gradient in pairs if gradient is not None]:
                    return used, list(outputs)
        return None

    @property
    def differentiated_inputs(self) -> list[int]:
        """Return the indices of the input tensors to which the reference gives a gradient."""
        return self._graph[0]

    @property
    def gradient_names(self) -> list[tuple[str, int]]:
        """Return the name of each gradient, with the index of its input."""
        args = self.forward.call.tensors
        return [(GRADIENT_OF + args[index].name, index) for index in self.differentiated_inputs]

    @property
    def grad_outputs(self) -> list[tuple[str, int]]:
        """Return the name of each differentiable result, with the index of its `grad_output`."""
        return [
            (name, index)
            for index, name in enumerate(self._graph[1], len(self.forward.call.tensors))
        ]

    @functools.cached_property
    def call(self) -> Call:
        """Return a call with the forward pass's arguments, and then each `grad_output`.

        The case gives the layout of the first `grad_output`. If that is not contiguous, the others
        are stepped, which shows both a kernel that ignores their strides and one that takes the
        first one's for all.
        """
        grad_output_args, first_index = [], len(self.forward.call.tensors)
        first_layout = self.case.layout(first_index)
        later_layout = "contiguous" if first_layout == "contiguous" else "stepped"
        for name, index in self.grad_outputs:
            result_type = self.forward.result_types[name]
            label = "grad_output" if name == RESULT else f"grad_output of {name}"
            dtype = str(result_type.dtype).removeprefix("torch.")
            layout = first_layout if index == first_index else later_layout
            grad_output_args.append(
                TensorArg(label, result_type.shape, dtype, layout, self.spec.grad_output_values)
            )
        return Call.of([*self.forward.call.leaves, *grad_output_args], {})

    @functools.cached_property
    def values(self) -> list[torch.Tensor]:
        """Return the forward pass's input values, and then those of each `grad_output`."""
        values, device = list(self.forward.values), self.adapter.reference_device
        for number, arg in enumerate(self.call.tensors[len(values) :]):
            # A `grad_output` with an input's seed would be correlated with that input, and a
            # normalising op would cancel it.
            dtype, seed = getattr(torch, arg.dtype), self.case.seed + 500 + number
            made = make_values(arg.values, arg.shape, (), dtype, seed, device)
            # `fitted` makes the values equal wherever the layout gives elements one address.
            values.append(place(arg.shape, arg.layout).fitted(made))
        return values

    @functools.cached_property
    def contract(self) -> Contract:
        """Return the contract of both passes together, derived from the forward pass's.

        If the reference gives no input a gradient, the contract is to raise `NoBackwardError`.
        """
        if self.forward.contract.raises:
            return self.forward.contract
        if not self.differentiated_inputs:
            return Contract(raises=NoBackwardError, message="the reference has none")
        # Autograd's leaves may not change in place, so `forward_pass` passes copies of those.
        changes = tuple(
            index
            for index in self.forward.contract.effects.changes
            if index not in self.differentiated_inputs
        )
        return Contract(effects=Effects(changes), may_raise=self.forward.contract.may_raise)

    def forward_pass(
        self, function: Function, inputs: Sequence[torch.Tensor], requiring_grad: Sequence[int]
    ) -> tuple[list[torch.Tensor], dict[str, Any]]:
        """Call the function so that the inputs at the indices `requiring_grad` require grad.

        Return those inputs, which are the leaves of autograd's graph, and the results by name.
        """
        tensors = list(inputs[: len(self.forward.call.tensors)])
        changes = self.forward.contract.effects.changes
        leaves = [inputs[index].detach().requires_grad_() for index in requiring_grad]
        with torch.enable_grad():
            for index, leaf in zip(requiring_grad, leaves, strict=True):
                tensors[index] = leaf.clone() if index in changes else leaf
            returned = self.forward.bind(function, tensors)()
        return leaves, self.forward.results(returned, tensors)

    def backward_arguments(
        self, results: Mapping[str, Any], tensors: Sequence[Any]
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return the results that require grad, and the `grad_output` of each among `tensors`."""
        pairs = [
            (results[name], tensors[index])
            for name, index in self.grad_outputs
            if torch.is_tensor(results.get(name)) and results[name].requires_grad
        ]
        if not pairs:
            raise NoBackwardError
        return [result for result, _ in pairs], [grad_output for _, grad_output in pairs]

    def results_and_gradients(
        self, results: Mapping[str, Any], gradients: Sequence[Any]
    ) -> dict[str, Any]:
        """Return the forward pass's results and the gradients together, by name."""
        detached = {n: x.detach() if torch.is_tensor(x) else x for n, x in results.items()}
        names = [name for name, _ in self.gradient_names]
        return detached | dict(zip(names, gradients, strict=True))

    def both_passes(self, function: Function, tensors: Sequence[Any]) -> dict[str, Any]:
        """Run the forward and backward passes, and return the results and gradients by name."""
        leaves, results = self.forward_pass(function, tensors, self.differentiated_inputs)
        outputs, grad_outputs = self.backward_arguments(results, tensors)
        return self.results_and_gradients(
            results, torch.autograd.grad(outputs, leaves, grad_outputs, materialize_grads=True)
        )

    def bind(self, function: Function, tensors: Sequence[Any], generator: Any = None) -> Function:
        """Return a function with no arguments that runs both passes on these tensors."""
        return functools.partial(self.both_passes, function, tensors)

    def reference(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        """Run both passes of the reference, and return its results and gradients by name."""
        return self.both_passes(self.spec.reference, tensors)

    def results(self, returned: Any, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        """Return `returned` as it is, since `both_passes` has already named the results."""
        return returned

    @functools.cached_property
    def result_types(self) -> dict[str, ResultType]:
        """Return the shape and dtype of each forward result and each gradient, by name."""
        args = self.forward.call.tensors
        gradients = {
            n: ResultType(args[index].shape, getattr(torch, args[index].dtype))
            for n, index in self.gradient_names
        }
        return self.forward.result_types | gradients


def _can_require_grad(dtype: str) -> bool:
    return "float" in dtype and "float8" not in dtype
