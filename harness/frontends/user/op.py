"""`Op`: a spec made from a reference, and an example call or a description of its inputs."""

import contextlib
import dataclasses
import functools
import io
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...devices.emulation.host import OnTheHost
from ...devices.vendors.adapters import adapter_for
from ...inputs.call import leaves
from ...inputs.distributions import DISTRIBUTIONS
from ...isolation.child import TimeLimits, isolated
from ...isolation.scratch import scratch_home
from ...isolation.time_limits import NoProgressError, time_limit
from ...judging.gradient_problem import GradientProblem
from ...judging.oracles.oracle import Oracle, Tolerance
from ...judging.oracles.shadow import ShadowOracle
from ...judging.oracles.trace import record
from ...judging.oracles.two_sample import TwoSampleOracle
from ...judging.problem import META, Problem, problem_of
from ...judging.spec import Arithmetic, Spec
from ...model.case import FLOATS, GRADIENT, Case
from ...model.errors import BrokenReferenceError, HarnessError
from ...model.settings import Settings
from ...project.config import dtype_named, one_of
from . import modules, parts
from .cost import count_on_meta
from .example import Example, examples_in, parameter_names
from .inference import infer_signature
from .last_dim import SHAPES, LastDimCalls
from .named import Input, named_signature, with_allowed
from .probe import CheckedBackwards
from .probing import require_dtypes, settle
from .reference_calls import calling_reference
from .scaled import ScaledOracle
from .signature import Signature
from .sized import Definition, SizedCalls

_THOROUGH = range(2**10, 2**14)  # elements of a random case that is called many times


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """A spec's own tensors lie on the host, and are the same in every process."""
    with torch.random.fork_rng(devices=[]), OnTheHost():
        torch.default_generator.manual_seed(0)
        yield


class Op(Spec):
    """An op of your own. See docs/adding-an-op.md.

    Parameters:
        name: The function, or module, to look for in an implementation.
        reference: Plain PyTorch that computes the op: a function or an `nn.Module`.
        inputs: Each tensor argument in order, with its named sizes (`"M K"`), an `Input`, or one
            of `full`, `last` and `rows`. With neither this nor `example`, one `full` tensor.
        example: The arguments of a call that works: a tuple, a dict, or a list of them.
        sizes: For a named size, the values that it may take.
        arguments: Other arguments by name, each with the values to try.
        dtypes: The float dtypes to try.
        values: The value recipes to try, in place of the usual ones.
        scale: `scale(result, *inputs, **arguments)` gives the size S of each element's terms;
            8 * eps * S is added to its bound.
    """

    upstream_values = "normal"
    times_gradients = True

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        inputs: Mapping[str, str | Input] | None = None,
        *,
        example: Any = None,
        sizes: Mapping[str, Sequence[int] | int] | None = None,
        arguments: Mapping[str, Sequence[Any]] | None = None,
        dtypes: Sequence[Any] = FLOATS,
        values: Sequence[str] | None = None,
        scale: Callable[..., torch.Tensor] | None = None,
    ) -> None:
        caller = traceback.extract_stack(limit=2)[0]
        self._lists_dtypes = dtypes is not FLOATS
        self.name, self._origin = name, f"{caller.filename}, line {caller.lineno}"
        self._given, self._example, self._sizes, self._scale = (
            reference,
            example,
            sizes or {},
            scale,
        )
        self._random: dict[Any, bool] = {}
        self._limits = TimeLimits(call_s=Settings().timeout)
        with self._naming_the_spec(), self._refusals():
            if not (isinstance(name, str) and name.isidentifier()):
                raise HarnessError(f"an op's name must be a function's name, which {name!r} is not")
            if not callable(reference) or isinstance(reference, type):
                raise HarnessError(
                    f"the reference must be a function or a module, not {reference!r}"
                )
            if inputs is not None and (example is not None or not isinstance(inputs, Mapping)):
                raise HarnessError("give either `inputs`, a dict of shapes, or `example=`")
            self._inputs = dict(inputs or ({"x": "full"} if example is None else {}))
            self._arguments = {n: _choices(n, given) for n, given in (arguments or {}).items()}
            self._dtypes = [one_of("float dtype", dtype_named(d), FLOATS) for d in _listed(dtypes)]
            self._recipes = values and [
                one_of("value recipe", v, DISTRIBUTIONS) for v in _listed(values)
            ]
            by_rows = [given for given in self._inputs.values() if given in list(SHAPES)]
            if by_rows and len(by_rows) < len(self._inputs):
                raise HarnessError(f"`{by_rows[0]}` does not go with named sizes; name them all")
            self.strict_refusals = bool(by_rows)
            self._signatures: Sequence[Signature] = ()
            self._state = (
                modules.state_of(reference) if isinstance(reference, torch.nn.Module) else {}
            )
            self._reference = (
                modules.as_function(reference, list(self._state)) if self._state else reference
            )  # type: ignore[arg-type]
            if self._state and example is None:
                raise HarnessError("a module with parameters needs `example=`")
            if self._inputs and not by_rows:
                named_signature(self._inputs, self._arguments)

    @contextlib.contextmanager
    def _naming_the_spec(self) -> Iterator[None]:
        try:
            yield
        except (HarnessError, BrokenReferenceError) as error:
            raise HarnessError(f"{self._origin}: {self.name}: {error}") from error

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        """Whatever is wrong with the spec is said with the line to change."""
        try:
            yield
        except Exception as error:
            cause = error.__cause__ if isinstance(error, HarnessError) else error
            said = (
                str(error)
                if isinstance(error, HarnessError)
                else "on its example, its reference raises"
            )
            if cause and not isinstance(cause, HarnessError):
                said += f" {type(cause).__name__}: {next(iter(str(cause).splitlines()), '')}"
                file = self._origin.rpartition(", line")[0] or self._origin
                inside = [
                    f for f in traceback.extract_tb(cause.__traceback__) if f.filename == file
                ]
                said += f" (line {inside[-1].lineno})" if inside else ""
            raise HarnessError(said) from error

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        tensors = [leaf for leaf in leaves((args, kwargs)) if torch.is_tensor(leaf)]
        device = tensors[0].device.type if tensors else "cpu"
        on_the_host = OnTheHost(device) if device in ("cpu", "meta") else contextlib.nullcontext()
        with calling_reference(tensors), on_the_host:
            return self._reference(*args, **kwargs)

    def for_compiler(self) -> Callable[..., Any]:
        return self._reference

    def adapt(self, implementation: Any) -> Callable[..., Any]:
        if isinstance(implementation, type) and issubclass(implementation, torch.nn.Module):
            implementation = self._built(implementation)
        elif isinstance(implementation, type) and issubclass(
            implementation, torch.autograd.Function
        ):
            implementation = implementation.apply  # type: ignore[attr-defined]
        return modules.adapted(implementation, self._state, self.name)

    def _built(self, model: Any) -> torch.nn.Module:
        return model()

    @functools.cached_property
    def _given_examples(self) -> list[Any]:
        return examples_in(self._example)

    @functools.cached_property
    def _parameters(self) -> tuple[list[str], dict[str, Any]]:
        return parameter_names(getattr(self._given, "forward", self._given))

    @functools.cached_property
    def _examples(self) -> list[Example]:
        return [Example(given, self._parameters[0], self._state) for given in self._given_examples]

    def _definition(self, example: int | None = None) -> Definition:
        """With `example`, of that one alone."""
        makers = {n: x.make for n, x in self._inputs.items() if isinstance(x, Input) and x.make}
        return Definition(
            *(
                self.name,
                self.reference,
                self._arguments,
                self._parameters[1],
                makers,
                self._recipes,
            ),
            lambda number: self._examples[number if example is None else example].leaves,
        )

    def inferred(self, limits: TimeLimits | None = None) -> Sequence[Signature]:
        self._limits = limits or self._limits
        if not (self._signatures or self.strict_refusals):
            with self._naming_the_spec(), self._refusals():
                examples = [] if self._inputs else self._examples

            def infer(reference: Callable[..., Any]) -> list[Signature]:
                # The fused kernels of attention check fewer of their sizes.
                with self._refusals(), seeded(), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
                    return self._infer(reference, examples)

            with self._naming_the_spec():
                self._signatures = isolated(infer, self._checked, limits=self._limits)
        return self._signatures

    def _checked(self, *args: Any, **kwargs: Any) -> Any:
        with CheckedBackwards():
            return self.reference(*args, **kwargs)

    def adopt(self, inferred: Sequence[Signature]) -> None:
        self._signatures = inferred

    def _infer(self, reference: Callable[..., Any], examples: list[Example]) -> list[Signature]:
        if self._inputs:
            guesses = [named_signature(self._inputs, self._arguments)]
        else:
            guesses = [infer_signature(each, reference, self._arguments) for each in examples]
        for name in self._sizes:
            one_of("size", name, dict.fromkeys(n for guess in guesses for n in guess.by_name))
        signatures = []
        for number, guess in enumerate(guesses):
            dtypes = [
                dtype for dtype in guess.dtypes if dtype in self._dtypes or dtype not in FLOATS
            ]
            guess = with_allowed(dataclasses.replace(guess, dtypes=tuple(dtypes)), self._sizes)
            definition = dataclasses.replace(self._definition(number), reference=reference)
            signatures.append(settle(definition, guess))
        if self._lists_dtypes:
            require_dtypes(signatures, {d for g in guesses for d in g.dtypes if d in self._dtypes})
        return signatures

    @functools.cached_property
    def inputs(self) -> SizedCalls | LastDimCalls:  # type: ignore[override]
        if self.strict_refusals:
            inputs: Any = self._inputs
            return LastDimCalls(self.name, inputs, self._arguments, self._dtypes, self._recipes)
        return SizedCalls(self._definition(), self.inferred())

    def _draws(self, problem: Problem) -> bool:
        """Whether the reference draws random numbers, given these arguments."""
        key = (problem.case.example, problem.case.args)
        if key not in self._random:
            small = self.inputs.miniature(problem.case).replace(scenario="", layouts=())
            if (
                self.inputs.work(problem.case) <= 2**16
                or problem.replace(**vars(small)).contract.raises
            ):
                small = problem.case.replace(scenario="", layouts=())
            tried = problem.replace(**vars(small))
            with torch.random.fork_rng(devices=[]):
                draws = bool(record(tried.reference, tried.values).random_steps)
            if not all(small.shape):  # which tells nothing of the others
                return draws
            self._random[key] = draws
        return self._random[key]

    def oracle(self, problem: Problem, tolerance: Tolerance) -> Oracle:
        if self._draws(problem):
            case, backward = problem.case, isinstance(problem, GradientProblem)
            plain = not case.layouts and case.values == "normal" and not case.scenario
            thorough = plain and problem.elements in _THOROUGH
            passes = (
                (problem.slopes, problem.upstream) if isinstance(problem, GradientProblem) else ()
            )
            return TwoSampleOracle(
                problem.reference, problem.values, tolerance, thorough and not backward, *passes
            )
        shadows = (
            problem.reference,
            lambda: parts.parts_of(problem),
            tolerance,
            problem.own_results,
        )
        if self._scale and problem.case.scenario != GRADIENT:
            return ScaledOracle(self._scale, problem, *shadows)
        return ShadowOracle(*shadows, problem.keep)

    def oracle_bytes(self, case: Case) -> int:
        return parts.BYTES_AN_ELEMENT * min(self.inputs.work(case), parts.PART[True])

    def arithmetic(self, problem: Problem) -> Arithmetic | None:
        count = count_on_meta(lambda: problem.reference(problem.tensors(META)))
        dtype = problem.call.tensors[0].dtype
        return Arithmetic(count.flops, count.product_flops, dtype) if count else None

    def has_gradient(self, case: Case) -> bool:
        small = self.inputs.miniature(case).replace(scenario=GRADIENT, layouts=())
        problems: Any = [
            problem_of(self, each, adapter_for("cpu"))
            for each in (small, case.replace(scenario=GRADIENT))
        ]

        def first_taken(_: object) -> int | None:
            taken = (at for at, each in enumerate(problems) if not each.forward.contract.raises)
            return next(taken, None)

        # Autograd cannot run after a fork, so only the forward pass is tried in a child first.
        with self._naming_the_spec(), scratch_home():
            if (at := isolated(first_taken, self.reference, 1, self._limits)) is None:
                return False
            try:
                with time_limit(self._limits.call_s), contextlib.redirect_stdout(io.StringIO()):
                    return bool(problems[at].takers)
            except (NoProgressError, SystemExit) as error:
                raise HarnessError(f"its reference's backward pass ends: {error!r}") from error

    @functools.cached_property
    def _differentiable(self) -> set[int]:
        """The examples in whose form the reference has a gradient."""
        firsts: dict[int, list[Case]] = {}
        for case in self.inputs.gradient_cases():
            if self.inputs.is_valid(case):
                firsts.setdefault(case.example, []).append(case)
        return {n for n, cases in firsts.items() if any(map(self.has_gradient, cases[:2]))}

    def gradient_cases(self) -> Iterator[Case]:
        return (
            case for case in self.inputs.gradient_cases() if case.example in self._differentiable
        )

    def timed_cases(self, seed: int, small: bool) -> Iterator[Case]:
        cases = list(self.inputs.timed_cases(seed, small))
        yield from cases
        if 0 in self._differentiable:
            yield from (case.replace(scenario=GRADIENT) for case in cases)


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | torch.dtype) else list(given)


def _choices(name: str, given: Any) -> list[Any]:
    if not isinstance(given, list | tuple | range) or not len(given):
        raise HarnessError(f"arguments: {name} takes a list of values to try, as in [{given!r}]")
    return list(given)
