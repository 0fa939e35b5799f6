"""Finding the lines behind the faults of an op that draws random numbers.

No single draw is wrong, so the lines that are blamed here are only guesses. They are read from the
trace, the record of every operation that ran in Triton's interpreter. The keys of `evidence.lanes`
are the operations that the result was computed from.
"""

import collections

from .evidence import BlamedLine, BlamedLines, TraceEvidence, launch_line

_ARITHMETIC = ("fadd", "fsub", "fmul", "fdiv", "log")


def random_bits(evidence: TraceEvidence) -> BlamedLines:
    """Yield the line that runs Philox, which is known by its `umulhi`, and that line's launch."""
    if philox := next((op for op in evidence.trace.operations if op.name == "umulhi"), None):
        yield BlamedLine(
            philox.line, "the seed and the counters of these random bits", is_guess=True
        )
        launch = launch_line(philox.launch)
        yield BlamedLine(launch, "what this launch takes from the generator", is_guess=True)


def draw_arithmetic(evidence: TraceEvidence) -> BlamedLines:
    """Yield the line that does most to turn random bits into a draw."""
    lines = collections.Counter(op.line for op in evidence.lanes if op.name in _ARITHMETIC)
    for line, _ in lines.most_common(1):
        yield BlamedLine(
            line, "most of the arithmetic from random bits to a draw is here", is_guess=True
        )
