"""A KernelBench problem, whose sizes are the integers that its file assigns at the top level.

A `Workload` is one call of the problem, given by those sizes. The problem's domain is the inputs
that a solution must handle.
"""

import ast
import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...devices.emulation.host import OnTheHost
from ...inputs.call import tensors_in
from ...inputs.sizes import Size, Sizes
from ...judging.oracles.bound import as_tensor, flatten
from ...model.errors import HarnessError
from ...model.grade import ProblemSource
from .convention import Constructor, Convention, ModuleCaller
from .problem import Problem, Workload, module_from

_SMALLEST_SIZE = 16  # a smaller integer is more likely a stride or a kernel's width than a size
_META = torch.device("meta")


def _size_nodes(tree: ast.Module) -> Iterator[tuple[str, int, Any, Any]]:
    """Yield each size as `(name, value, holder, key)`, where `holder[key]` is its AST node.

    `M, N = 64, 128` gives the names M and N, and `shape = (64, 128)` gives shape_0 and shape_1.
    """

    def walk(target: ast.expr, name: str, holder: Any, key: Any) -> Iterator[Any]:
        """Yield the name, value and AST position of each constant size in an assignment."""
        node = holder[key]
        if isinstance(node, ast.Tuple | ast.List):
            for index in range(len(node.elts)):
                if isinstance(target, ast.Tuple) and index < len(target.elts):
                    inner = target.elts[index]
                    yield from walk(inner, ast.unparse(inner), node.elts, index)
                else:
                    yield from walk(target, f"{name}_{index}", node.elts, index)
        elif not any(isinstance(inner, ast.Name) for inner in ast.walk(node)):
            with contextlib.suppress(Exception):
                value = eval(ast.unparse(node), {"__builtins__": {}})
                if type(value) is int and value >= _SMALLEST_SIZE and name.isidentifier():
                    yield name, value, holder, key

    for statement in tree.body:
        if isinstance(statement, ast.Assign):
            target = statement.targets[0]
            yield from walk(target, ast.unparse(target), vars(statement), "value")


def sizes_written_in(source: str) -> dict[str, int]:
    return {name: value for name, value, *_ in _size_nodes(ast.parse(source))}


class KernelBenchProblem(Problem):
    """A loaded problem. It states one shape, so any other is outside its domain.

    Its `torch.rand` is a placeholder for any input, so negative values are inside the domain.
    """

    convention = Convention(("ModelNew",), builds_module=True)
    axes_are_stated = False
    takes_any_sign = True

    def __init__(self, source: ProblemSource) -> None:
        super().__init__(source)
        self._written_sizes = sizes_written_in(source.reference)
        self.workloads = [Workload(self._written_sizes)]
        self.axes = [
            Size(name, value, takes_zero=False) for name, value in self._written_sizes.items()
        ]
        self._modules = functools.lru_cache(maxsize=64)(self._load)
        module = self.module_at(self._written_sizes)
        for name in ("Model", "get_inputs"):
            if not callable(getattr(module, name, None)):
                raise HarnessError(f"it defines no `{name}`")
        # This builds the model from its first argument, and calls it on the rest.
        self.function = ModuleCaller(module.Model)
        self.parameter_names = [
            "__init__",
            *[*inspect.signature(module.Model.forward).parameters][1:],
        ]

    def module_at(self, sizes: Sizes) -> Any:
        """Return the problem's module as it would be with these sizes written in its file."""
        return self._modules(tuple(sizes.items()))

    def _load(self, sizes: tuple[tuple[str, int], ...]) -> Any:
        """Run the problem's source with these sizes in place of its own, and return the module."""
        tree, changed = (
            ast.parse(self.source.reference),
            dict(set(sizes) - set(self._written_sizes.items())),
        )
        for name, _, holder, key in list(_size_nodes(tree)):
            if name in changed:
                holder[key] = ast.copy_location(ast.Constant(changed[name]), holder[key])
        path = self.source.path
        return module_from(self.source.reference, path, compile(tree, path, "exec"))

    def _constructor(self, sizes: Sizes) -> Constructor:
        """Return the arguments with which `Model` is built at these sizes."""
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return Constructor(getattr(self.module_at(sizes), "get_init_inputs", list)())

    def make(self, workload: Workload, device: torch.device, varies: bool) -> tuple[Any, ...]:
        """Return the model's constructor arguments, and then its inputs. `varies` has no effect."""
        module, constructor = self.module_at(workload.sizes), self._constructor(workload.sizes)
        with device:  # so that gigabytes are not made on the host first
            return (constructor, *module.get_inputs())

    def weights_and_elements(self, workload: Workload) -> tuple[int, int]:
        """Return the elements of the largest weight and of the largest input.

        The model is called on the meta device, which raises if its sizes do not fit together.
        """
        with OnTheHost("meta"):
            args = self.make(workload, _META, False)
            with contextlib.suppress(NotImplementedError):  # the meta device lacks some ops
                self.function(*args)
        weights = list(self.function.built(*args).parameters())
        largest = (max((x.numel() for x in xs), default=0) for xs in (weights, tensors_in(args)))
        return next(largest), next(largest)

    def largest_tensor(self, workload: Workload) -> int:
        return max(self.weights_and_elements(workload))

    def accepts(self, workload: Workload, args: Sequence[Any], actual: Any, expected: Any) -> bool:
        """Return whether the results are within KernelBench's own tolerance."""

        def is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
            tolerance = 1e-2 if other.itemsize < 4 else 1e-4
            parts = (x.reshape(-1).split(2**26) for x in (one, other.to(one.device)))
            return all(
                torch.allclose(*pair, tolerance, tolerance) for pair in zip(*parts, strict=True)
            )

        pairs = zip(flatten(actual).values(), flatten(expected).values(), strict=True)
        return all(is_close(as_tensor(one), as_tensor(other)) for one, other in pairs)
