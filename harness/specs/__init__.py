"""One spec an op: its signature, reference, bound and cases."""

import functools
import importlib.util
import sys
from pathlib import Path

from ..errors import HarnessError
from .rows.exponential import Exponential
from .rows.log_softmax import LogSoftmax
from .rows.log_softmax_backward import LogSoftmaxBackward
from .rows.logsumexp import LogSumExp
from .rows.prod import Prod, ProdDim
from .rows.row_spec import Spec
from .rows.safe_softmax import SafeSoftmax

_BUILT_IN = (LogSoftmax, LogSoftmaxBackward, LogSumExp, SafeSoftmax, Prod, ProdDim, Exponential)


@functools.cache
def load_specs(files: tuple[str, ...] = ()) -> dict[str, Spec]:
    """Our specs, and each `Op` at the top level of the user's `files`."""
    specs: dict[str, Spec] = {spec.name: spec() for spec in _BUILT_IN}
    for number, file in enumerate(files):
        name = f"_harness_spec_{number}"
        found = importlib.util.spec_from_file_location(name, file)
        if not Path(file).is_file() or found is None or found.loader is None:
            raise HarnessError(f"--spec {file}: no such Python file")
        module = sys.modules[name] = importlib.util.module_from_spec(found)
        sys.path.append(str(Path(file).parent))
        try:
            found.loader.exec_module(module)
        except (Exception, SystemExit) as error:
            raise HarnessError(f"--spec {file}: {type(error).__name__}: {error}") from error
        own = [value for value in vars(module).values() if isinstance(value, Spec)]
        if not own:
            raise HarnessError(f"--spec {file} defines no harness.Op")
        specs.update({spec.name: spec for spec in own})
    return specs
