"""Judges Triton kernels against aten, times them, and stores what it finds."""

import importlib
from typing import Any

__version__ = "0.1.0"
__all__ = ["Grader", "Input", "Op", "assert_matches", "inputs", "judge", "measure"]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `import harness` stays fast."""
    # On demand, since they import torch, which `--help`, `report` and `compare` do without.
    if name in ("Input", "Op"):
        from .frontends.user import op

        return getattr(op, name)
    if name == "inputs":
        return importlib.import_module(".inputs", __name__)
    if name in ("Grader", "assert_matches", "judge", "measure"):
        from . import api

        return getattr(api, name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")
