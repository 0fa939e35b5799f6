"""Trying an edit on a recorded case, and comparing the results with the expected ones.

An edit (a `Replacement`) is other code for one statement of a kernel. A replay runs again only
those launches of the recorded call that the edit affects, which is far faster than a real call. A
stray store is one outside its tensor.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ...devices.triton_internals.interpreting.kernel_trace import TooLongError
from ...devices.triton_internals.interpreting.replaying import Recording, Replayed, span_of
from ...devices.triton_internals.interpreting.statements import Source
from ...devices.triton_internals.interpreting.stepping import Replacement
from ...inputs.bits import same_bits
from ..checks.calls import FunctionUnderTest
from ..checks.guards import Poison
from ..oracles.bound import error_ratios
from ..oracles.noise import finite
from ..prepared_case import PreparedCase
from .rerun import Rerun

# Bytes to fill the memory that a kernel must not use. They make floats of an ordinary size, since
# NaN would hide what an edit changes.
MILD_POISON = Poison(0x3F, 0x3F, 0x3F)


class EditEffect(NamedTuple):
    """How the change that an edit makes to the results compares with their error."""

    share_of_wrong_changed: float  # the share of the wrong elements that change
    share_of_changed_wrong: float  # the share of the changed elements that were wrong
    alignment: float  # the absolute cosine between the change and the error
    spoils_right_result: bool  # whether a result changes that was wholly right


class ReplayableCase:
    """One case, recorded so that edits can be tried on it.

    It calls the function under test once, with the bytes of `poison` in the memory that must not be
    used. `sources` are the Triton functions that may be edited. `is_usable` says whether the call
    can be replayed. If it can, `fails` says whether it fails with no edit.
    """

    def __init__(
        self,
        under_test: FunctionUnderTest,
        prepared: PreparedCase,
        poison: Poison,
        sources: Sequence[Source],
        deadline: float,
    ) -> None:
        self.recording = Recording(sources, deadline)

        @contextlib.contextmanager
        def watched() -> Iterator[None]:
            with under_test.watched(), self.recording.recording():
                yield

        self.rerun = rerun = Rerun(
            dataclasses.replace(under_test, watched=watched), prepared, poison
        )
        results = rerun.report.results if rerun.report else None
        self.is_usable = False
        self._verdicts = weakref.WeakKeyDictionary[Replayed, bool]()
        if results is None:
            return
        self._results = {name: x.detach() for name, x in results.items() if torch.is_tensor(x)}
        # Pairs of a result's name and its `Expected`, whose `piece` is the slice that it covers.
        self._expected = rerun.bounds
        # Each input that the call must not change, with the values that it was given.
        self._inputs = [
            (x, values)
            for index, (x, values) in enumerate(
                zip(rerun.caller.tensors, prepared.values, strict=False)
            )
            if index in rerun.read_only and x.numel()
        ]
        wanted = [*self._results.values(), *(x for x, _ in self._inputs)]
        self.is_usable = self.recording.finish(wanted)
        self._wrong = [
            error_ratios(self._results[name][expected.piece], expected) > 1
            for name, expected in self._expected
        ]
        # An empty `Replayed` stands for the recorded call itself: no storage differs from it.
        self.fails = not self._passes(Replayed({}, self.recording.stray_stores))

    def _replay(self, replacement: Replacement) -> Replayed | None:
        """Replay the call with an edit. Return None if it then raises or takes too long."""
        with contextlib.suppress(Exception, TooLongError):
            return self.recording.replay(replacement)
        return None

    def _after_replay(self, replayed: Replayed, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor's contents after a replay, or the same object if they did not change."""
        if (contents := replayed.changed.get(span_of(tensor.untyped_storage()))) is None:
            return tensor
        storage = torch.frombuffer(bytearray(contents), dtype=tensor.dtype)
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _passes(self, replayed: Replayed) -> bool:
        """Return whether a replay gives right results, with no stray store or changed input."""
        if replayed.stray_stores:
            return False
        results = {name: self._after_replay(replayed, x) for name, x in self._results.items()}
        for (name, expected), wrong in zip(self._expected, self._wrong, strict=True):
            if results[name] is self._results[name]:
                if wrong.any():
                    return False
            elif error_ratios(results[name][expected.piece], expected).max() > 1:
                return False
        if not all(
            same_bits(self._after_replay(replayed, x), values) for x, values in self._inputs
        ):
            return False
        report, oracle = self.rerun.report, self.rerun.oracle
        if not (report and oracle):
            return True
        return not oracle.check([{**(report.results or {}), **results}])[0].faults

    def passes_with(self, replacement: Replacement) -> bool:
        """Return whether the case passes when it is replayed with this edit."""
        if (replayed := self._replay(replacement)) and replayed not in self._verdicts:
            self._verdicts[replayed] = self._passes(replayed)
        return bool(replayed and self._verdicts[replayed])

    def effect_of(self, replacement: Replacement) -> EditEffect | None:
        """Return what an edit does to the results.

        Return None if the kernel cannot run with it, or if the case has no wrong element to compare
        with. If the case has stray stores, `share_of_wrong_changed` only says whether the edit
        changes those.
        """
        if (replayed := self._replay(replacement)) is None:
            return None
        if self.recording.stray_stores:
            return EditEffect(replayed.stray_stores != self.recording.stray_stores, 1.0, 0.0, False)
        if not any(wrong.any() for wrong in self._wrong):
            return None
        changes, errors, changed_masks, spoils_right_result = [], [], [], False
        for (name, expected), wrong in zip(self._expected, self._wrong, strict=True):
            before = self._results[name][expected.piece].double()
            after = self._after_replay(replayed, self._results[name])[expected.piece].double()
            scale = float(finite(expected.values.double()).abs().max()) or 1.0
            changes.append(finite(after - before).flatten() / scale)
            errors.append(finite(expected.values - before).flatten() / scale)
            is_same = (after == before) | (after.isnan() & before.isnan())
            changed_masks.append(
                ~(is_same | ((after - before).abs() < expected.allowed / 4)).flatten()
            )
            spoils_right_result |= bool(changed_masks[-1].any() and not wrong.any())
        change, error, is_changed = map(torch.cat, (changes, errors, changed_masks))
        is_wrong = torch.cat([wrong.flatten() for wrong in self._wrong])
        wrong_and_changed = int((is_changed & is_wrong).sum())
        alignment = float((change @ error).abs() / (change.norm() * error.norm()).clamp(1e-300))
        return EditEffect(
            wrong_and_changed / int(is_wrong.sum()),
            wrong_and_changed / max(int(is_changed.sum()), 1),
            alignment,
            spoils_right_result,
        )
