"""Each op's invariants, such as determinism. docs/reference/invariants.md lists them."""

from .engine import Engine, SuiteCase


def test_invariants(engine: Engine, invariant_case: SuiteCase) -> None:
    engine.require_invariants(invariant_case)
