"""Running the module that `source` has made. Huawei's venv imports this too, as a plain file."""

import functools
import hashlib
import linecache
import sys
from types import ModuleType
from typing import Any


@functools.cache
def load(source: str) -> dict[str, Any]:
    name = f"kernels_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)
    file = module.__file__ = f"{name}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # Triton reads it
    exec(compile(source, file, "exec"), vars(module))
    return vars(module)
