"""A trace run again in float64: once exactly, and then with each step's rounding as noise."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...inputs.call import map_leaves
from ...model.faults import Obstacle, not_checked
from . import formulas, steps, sums, unspecified
from .noise import Noise, finite, serial_share
from .oracle import HALF_ACCUMULATOR
from .steps import CAST, JUMP, MOVE, OTHER, POINTWISE, RANDOM, ROUNDING, SUM, Analysis, is_float
from .trace import Slot, Step, Trace, outputs_of

# A few shadows reach some two spreads, and the bound is six. Where a flip is all or nothing, the
# operand's noise is widened to match.
_REACH = 3.0
_EXACT_INTEGERS = 2**24
_INTERPOLATES = re.compile("upsample_(?!nearest)|grid_sampler")


@dataclass
class Shadow:
    results: dict[str, torch.Tensor] = field(default_factory=dict)
    tables: dict[Step, torch.Tensor] = field(default_factory=dict)  # what each selection chose from


def widened(tensor: torch.Tensor, copy: bool = False) -> torch.Tensor:
    return tensor.to(_wide(tensor.dtype), copy=copy)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return (
        torch.float64
        if dtype.is_floating_point
        else torch.complex128
        if dtype.is_complex
        else dtype
    )


class Replayer:
    def __init__(self, trace: Trace, precision: Sequence[str] = ()) -> None:
        self.trace, self.analysis, self._precision = trace, Analysis(trace), precision
        # What the exact run learns, for the noisy ones.
        self._spreads: dict[Step, list[torch.Tensor | None]] = {}
        self._operands: dict[tuple[Step, int], torch.Tensor] = {}
        self._clips: dict[Step, tuple[torch.Tensor, torch.Tensor]] = {}  # operand and result
        self._term_size: torch.Tensor | None = None  # of the latest matrix product's results
        self.integral = self.analysis.polynomial and HALF_ACCUMULATOR not in precision

    def run(self, noise: Noise | None = None, draws: torch.Tensor | None = None) -> Shadow:
        """With no noise, the exact run, which must come first."""
        trace, shadow = self.trace, Shadow()
        tensors = {slot: widened(t, True).contiguous() for slot, t in trace.given.items()}
        for step in trace.steps:
            args, kwargs = self._arguments(step, tensors, noise)
            if step.name in steps.SELECTIONS and step in self.analysis.selections.values():
                shadow.tables[step] = args[0].clone()
            if not noise:
                unspecified.refuse(step, args, self.analysis)
            results = self._results(step, args, kwargs, noise, draws)
            for slot, result in zip(step.outputs, results, strict=True):
                if slot is not None and slot not in step.last_uses:
                    tensors[slot] = self._as_recorded(step, slot, result)
            for slot in step.last_uses:
                tensors.pop(slot, None)
        shadow.results = {name: tensors[slot] for name, slot in trace.results.items()}
        return shadow

    def _accumulator(self, dtype: torch.dtype) -> torch.dtype:
        """No kernel has to compute in float64 unless its inputs are float64."""
        double = self.analysis.double and dtype in (torch.float64, torch.complex128)
        return torch.float64 if double else torch.float32

    def _arguments(self, step: Step, tensors: dict[int, torch.Tensor], noise: Noise | None) -> Any:
        family, forms = self.analysis.families[step], self.trace.forms
        dtype = forms[step.outputs[0] or 0].dtype if step.outputs else torch.float32

        def given(leaf: Any) -> Any:
            if isinstance(leaf, Slot):
                return self._operand(step, leaf.index, tensors[leaf.index], noise)
            if isinstance(leaf, torch.dtype):
                return _wide(leaf)
            if isinstance(leaf, float) and family == MOVE and dtype.is_floating_point:
                stored = step.name not in ("mul", "div")  # as a fill value or a limit is
                return torch.tensor(leaf, dtype=torch.float64).to(dtype).item() if stored else leaf
            return None if isinstance(leaf, torch.Generator) else leaf

        args, kwargs = map_leaves(given, (step.args, step.kwargs))
        return ((*args[:2], False) if step.name == "_softmax" else args), kwargs

    def _operand(self, step: Step, slot: int, x: torch.Tensor, noise: Noise | None) -> Any:
        """`x`, with the errors that a kernel may put into it before this step."""
        analysis, dtype = self.analysis, self.trace.forms[slot].dtype
        family, computed = analysis.families[step], slot in analysis.computed[step]
        target = step.in_place and slot == step.operands[0]
        if not x.is_floating_point() or not x.numel() or (target and step.name == "copy"):
            return x
        if family in (ROUNDING, JUMP) and computed:
            if not noise:
                self._operands[step, slot] = x.clone()
                return x
            widening = finite(x - self._operands[step, slot]) * (_REACH - 1)
            return x.add_(widening) if target else x + widening
        if not noise:
            return x
        if step.name in steps.PRODUCTS and computed and analysis.half and dtype.itemsize > 2:
            if not self.integral:  # as flash attention rounds its probabilities
                noise.round(x := x.clone(), analysis.half, 0.5)
        elif family == OTHER or (family == POINTWISE and step.name not in steps.WELL_CONDITIONED):
            whole_power = step.name == "pow" and slot != step.operands[0]
            if not whole_power:  # as `exp` does, which first multiplies by log2(e)
                noise.round(x := x if target else x.clone(), self._accumulator(dtype), 1.0)
        return x

    def _results(
        self, step: Step, args: Any, kwargs: Any, noise: Noise | None, draws: torch.Tensor | None
    ) -> list[Any]:
        family, forms = self.analysis.families[step], self.trace.forms
        dtypes = [None if slot is None else forms[slot].dtype for slot in step.outputs]
        spreads: Sequence[torch.Tensor | None] = self._spreads.get(step, ())
        if noise and step.name in steps.ADDITIONS and dtypes[0] and is_float(dtypes[0]):
            spreads = [self._cancellation(args, dtypes[0])]
        sizes = sums.masses(step, args, kwargs) if family == SUM and not noise else ()
        clips = step.name in steps.CLIPS and step.operands[0] in self.analysis.computed[step]
        results = (
            self._clipped(step, args, kwargs, noise)
            if clips
            else self._computed(step, args, kwargs, noise)
        )
        if step.name in steps.UNWRITTEN:
            unspecified.fill_unwritten(results[0], exact=not noise)
        if noise and family == MOVE and step.name in steps.OVERWRITES:
            unspecified.vary_overwritten(step, args, results[0], noise)
        if noise and step.name == "mode":
            unspecified.vary_tied_modes(step, args[0], results[0], noise)
        if noise and _INTERPOLATES.search(step.name):
            unspecified.vary_interpolated_infinities(args[0], results[0], noise)
        if family == RANDOM and draws is not None:
            results[0].copy_(draws)
        if not noise:
            self._learn(step, args, kwargs, results, sizes, dtypes)
        for place, (result, dtype) in enumerate(zip(results, dtypes, strict=True)):
            if dtype is None or result is None or not result.numel() or family in (MOVE, RANDOM):
                continue
            if dtype.is_floating_point and not is_float(dtype):
                result.copy_(result.to(dtype))
            elif noise and is_float(dtype) and family == ROUNDING:
                if step.name in ("div", "floor_divide") and not step.in_place:
                    self._flip_quotient(step, args, result, dtype, noise)
            elif noise and is_float(dtype):
                if place < len(spreads) and spreads[place] is not None and not self.integral:
                    self._add_spread(step, args, result, spreads[place], noise)
                self._round(step, result, dtype, noise)
        return results

    def _flip_quotient(
        self, step: Step, args: Any, result: torch.Tensor, dtype: torch.dtype, noise: Noise
    ) -> None:
        """A quotient may be rounded before it is made whole, unless it is whole already."""
        a, b = (torch.as_tensor(x, dtype=torch.float64, device=result.device) for x in args[:2])
        quotient = (a / b).contiguous()
        narrow = dtype if dtype.itemsize == 2 else self._accumulator(dtype)
        inexact = (a.fmod(b) != 0) | (quotient.to(narrow) != quotient)
        noise.round(rounded := quotient.clone(), narrow, _REACH / 2, inexact)
        whole = torch.trunc if step.argument("rounding_mode") == "trunc" else torch.floor
        result.add_(finite(whole(rounded) - whole(quotient)) * (quotient.abs() > 0.5))

    def _clipped(self, step: Step, args: Any, kwargs: Any, noise: Noise | None) -> list[Any]:
        """On the flat side, a few shadows all agree, though a rarer error would cross over."""
        operand = args[0].clone()
        (result,) = self._computed(step, args, kwargs, noise)
        if not noise:
            self._clips[step] = (operand, result.clone())
            return [result]
        exact, its_result = self._clips[step]
        far = operand.add_(finite(operand - exact), alpha=_REACH - 1)
        (reached,) = self._computed(step, (far, *args[1:]), kwargs, noise)
        return [result.add_(finite(reached - its_result) * (result == its_result) / _REACH)]

    def _computed(self, step: Step, args: Any, kwargs: Any, noise: Noise | None) -> list[Any]:
        forms = self.trace.forms
        scaled = "upsample_nearest" in step.name and any(type(x) is float for x in args)
        if scaled and not self.analysis.double and args[0].is_floating_point():
            args = (args[0].float(), *args[1:])  # its indices are worked out in that dtype
        if step.op is not torch.ops.aten.view.dtype and step.name != "nextafter":
            try:
                result = step.op(*args, **kwargs)
                source: Any = args[step.name == "copy"] if step.name in steps.CASTS else None
                if noise and isinstance(source, torch.Tensor) and source.is_floating_point():
                    unspecified.vary_undefined_casts(source, result, noise)
                return [widened(x) if torch.is_tensor(x) else x for x in outputs_of(result)]
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, IndexError, ValueError, TypeError) as error:
                if step.in_place or step.op.is_view:
                    raise _no_shadow(step, error) from error
        # It works on bits, or has no float64 kernel: it runs in its own dtypes.
        dtypes = iter([forms[slot].dtype for slot in step.operands])
        args, kwargs = map_leaves(
            lambda x: x.to(next(dtypes)) if torch.is_tensor(x) else x, (args, kwargs)
        )
        args = [
            old if isinstance(old, torch.dtype) else new
            for old, new in zip(step.args, args, strict=True)
        ]
        kwargs |= {name: old for name, old in step.kwargs.items() if isinstance(old, torch.dtype)}
        try:
            return [
                widened(x) if torch.is_tensor(x) else x
                for x in outputs_of(step.op(*args, **kwargs))
            ]
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise _no_shadow(step, error) from error

    def _as_recorded(self, step: Step, slot: int, result: torch.Tensor) -> torch.Tensor:
        """In the reference's own layout, on which its later views rely."""
        form = self.trace.forms[slot]
        if result.shape != form.shape:
            raise not_checked(
                f"the shape of the reference's {step.name} depends on its rounding",
                Obstacle.NO_SINGLE_ANSWER,
            )
        if result.stride() == form.strides or step.op.is_view or step.in_place or 0 in form.strides:
            return result
        return result.new_empty_strided(form.shape, form.strides).copy_(result)

    def _cancellation(self, args: Any, dtype: torch.dtype) -> torch.Tensor:
        """A kernel may add in another order, and so be off by a rounding of either term."""
        device = args[0 if torch.is_tensor(args[0]) else 1].device
        a, b = (torch.as_tensor(x, device=device).abs().double() for x in args[:2])
        return finite(a.maximum(b)).mul_(torch.finfo(self._accumulator(dtype)).eps / 2)

    def _learn(
        self, step: Step, args: Any, kwargs: Any, results: Any, sizes: Any, dtypes: Any
    ) -> None:
        """From the exact run, the spreads of the steps that add up many terms."""
        family, first = self.analysis.families[step], results[0]
        floats = [x for x in (*results, *sizes) if torch.is_tensor(x) and is_float(x.dtype)]
        if self.integral and family != MOVE:
            self.integral = all(x.abs().max() < _EXACT_INTEGERS for x in floats if x.numel())
        own = next((dtype for dtype in dtypes if dtype and is_float(dtype)), None)
        if not (floats and own) or family not in (SUM, OTHER, POINTWISE):
            return
        wide = self._accumulator(own)
        unit = torch.finfo(wide).eps / 2
        known = formulas.spread_of(step, args, floats[0], wide) if floats[0].numel() else None
        if known is not None or family == POINTWISE:
            self._spreads[step] = [known]
        elif family == SUM and not floats[0].is_complex():
            if step.name == "bmm" or step.name == "mm":
                self._term_size = finite(sizes[0]) / math.sqrt(max(args[0].shape[-1], 1))
            spread = (results, sizes, self.analysis, self._precision, wide)
            self._spreads[step] = sums.sum_errors(step, args, kwargs, *spread)
        elif step.name in steps.SOFTMAXES and first.numel() and first.dim():
            dim = step.argument("dim")
            # A backward pass makes them again from the logsumexp, which is rounded at its own size.
            share = 4 + math.sqrt(first.shape[dim]) + 2 * finite(args[0].amax(dim, True)).abs()
            serial = serial_share(sums.rows_of(first, [dim % first.dim()]), wide) / 3
            self._spreads[step] = [share * unit + serial]
        elif step.name == "_softmax_backward_data" and first.numel() and first.dim():
            self._spreads[step] = [self._error_of_row_sum(step, args, unit)]
        else:
            count = max((x.numel() for x in outputs_of(args) if torch.is_tensor(x)), default=1)
            self._spreads[step] = [
                _generic_spread(x, unit, count) if any(x is y for y in floats) else None
                for x in results
            ]

        if _INTERPOLATES.search(step.name):
            self._spreads[step] = sums.with_coordinate_errors(
                self._spreads[step], args, results, unit
            )

    def _error_of_row_sum(self, step: Step, args: Any, unit: float) -> torch.Tensor:
        """Of `sum(gradient * probabilities)`, which flash attention has from its output."""
        (gradient, p), dim = map(finite, args[:2]), step.argument("dim")
        error = (gradient * p).abs_().sum(dim, True) * unit * (2 + math.sqrt(p.shape[dim]))
        if self._term_size is not None and self._term_size.numel() == p.numel():
            rounding = torch.finfo(self.analysis.half).eps / 2 if self.analysis.half else 4 * unit
            terms = (self._term_size.reshape(p.shape) * p).norm(dim=dim, keepdim=True)
            error += terms * rounding
        return error

    def _add_spread(self, step: Step, args: Any, result: Any, spread: Any, noise: Noise) -> None:
        if step.name in steps.SOFTMAXES and result.dim():
            noise.add(result, finite(result) * spread)
        elif step.name == "_softmax_backward_data" and result.dim():
            noise.add(result, finite(args[1]) * spread, key=spread.contiguous())
        else:
            noise.add(result, spread)

    def _round(self, step: Step, result: torch.Tensor, dtype: torch.dtype, noise: Noise) -> None:
        family, wide = self.analysis.families[step], self._accumulator(dtype)
        narrow = dtype if dtype.itemsize == 2 else wide
        if family == CAST or self.integral:
            source = self.trace.forms[step.operands[-1]].dtype if family == CAST else dtype
            if family != CAST or steps.rounds_in_cast(source, dtype):
                inexact = None if result.is_complex() else result.to(narrow) != result
                noise.round(result, narrow, 0.5, inexact)
        elif dtype.itemsize == 2:
            noise.round(result, dtype, 0.5)
        else:  # a card's division, exp and log are a few ulps off; float64's shadow errs too
            ulps = 1.0 if family == SUM or step.name in (*steps.ADDITIONS, "mul") else 2.0
            noise.round(result, wide, ulps * (1.5 if wide == torch.float64 else 1))


def _generic_spread(result: torch.Tensor, unit: float, count: int) -> torch.Tensor:
    """For an op that no rule covers: each element may be a sum of its share of the input."""
    size = finite(result.abs())
    return (size + size.mean()) * unit * (8 + math.sqrt(count / max(result.numel(), 1)))


def _no_shadow(step: Step, error: Exception) -> Exception:
    cause = str(error).splitlines()[0][:120] if str(error) else type(error).__name__
    return not_checked(f"the reference's {step.name} cannot be run in float64: {cause}")
