"""The lines behind a sampler's faults. No one draw is wrong, so these are guesses."""

import collections

from ...model.header import GUESS
from .evidence import Clue, Clues, Evidence, launch_line


def random_bits(evidence: Evidence) -> Clues:
    """Philox is all that multiplies high words."""
    if drawn := next((x for x in evidence.tape.operations if x.name == "umulhi"), None):
        yield Clue(drawn.at, f"{GUESS}the seed and the counters of these random bits")
        yield Clue(launch_line(drawn.launch), f"{GUESS}what this launch takes from the generator")


def transform(evidence: Evidence) -> Clues:
    steps = (
        step for step in evidence.lanes if step.name in ("fadd", "fsub", "fmul", "fdiv", "log")
    )
    for at, _ in collections.Counter(step.at for step in steps).most_common(1):
        yield Clue(at, f"{GUESS}most of the arithmetic from random bits to a draw is here")
