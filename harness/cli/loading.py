"""A command's module is imported only when it runs, since some need torch and others pandas."""

import importlib
from typing import Any

from ..model.errors import HarnessError, root_cause


def imported(module: str) -> Any:
    try:
        return importlib.import_module(f".{module}", __package__)
    except (ImportError, OSError, RuntimeError) as error:
        raise HarnessError(
            f"the installed packages do not load ({root_cause(error)}); run `harness doctor`"
        ) from error
