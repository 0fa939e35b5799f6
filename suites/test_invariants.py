"""Each op's invariants: determinism, isolation, CUDA graphs, training and large sizes."""

from .engine import Engine, SuiteCase


def test_invariants(engine: Engine, invariant_case: SuiteCase) -> None:
    engine.require_invariants(invariant_case)
