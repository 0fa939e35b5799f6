"""Oracles say what is expected of a call's results: values within a bound, or a distribution."""
