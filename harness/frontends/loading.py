"""Finding the spec of an op by its name: built in, in the user's files, or an aten operator.

A "problem" here is a task from a benchmark suite, such as KernelBench.
"""

import contextlib
import functools
import importlib.util
import sys
import traceback
from collections.abc import ValuesView
from pathlib import Path
from types import ModuleType

from ..devices import emulation
from ..devices.vendors import adapters
from ..isolation.time_limits import NoProgressError
from ..judging.spec import Spec
from ..model.case import ATEN
from ..model.errors import HarnessError
from ..model.foreign_messages import may_need_gpu_to_import
from ..project import problem_files
from .aten import schemas
from .aten.op import AtenOp
from .builtin.exponential import Exponential
from .builtin.log_softmax import LogSoftmax
from .builtin.log_softmax_backward import LogSoftmaxBackward
from .builtin.logsumexp import LogSumExp
from .builtin.op import BuiltInOp
from .builtin.prod import Prod, ProdDim
from .builtin.safe_softmax import SafeSoftmax
from .problems.op import ProblemOp
from .user import kernelbench
from .user.reproducible import reproducibly

_BUILT_IN = (LogSoftmax, LogSoftmaxBackward, LogSumExp, SafeSoftmax, Prod, ProdDim, Exponential)
BUILT_IN_SPECS: dict[str, BuiltInOp] = {spec.name: spec() for spec in _BUILT_IN}


class Specs(dict[str, Spec]):
    """Specs by name. Any overload of aten can be looked up, but is listed only once it is added."""

    def __contains__(self, name: object) -> bool:
        is_aten = isinstance(name, str) and name.startswith(ATEN) and schemas.overload(name)
        return bool(is_aten) or super().__contains__(name)

    def __missing__(self, name: str) -> Spec:
        if name not in self:
            raise KeyError(name)
        return _aten_op(name)


_aten_op = functools.cache(AtenOp)


@functools.cache
def load_specs(files: tuple[str, ...] = ()) -> Specs:
    """Return the built-in specs, and those that the user's `files` define."""
    specs = Specs(BUILT_IN_SPECS)
    for number, file in enumerate(files):
        try:
            for spec in _specs_of_file(file, f"_harness_spec_{number}"):
                specs[spec.name], spec.file = spec, file
        except HarnessError:
            raise
        except (Exception, SystemExit, NoProgressError) as error:
            inside = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
            where = f", line {inside[-1].lineno}" if inside else ""
            raise HarnessError(f"--spec {file}{where}: {type(error).__name__}: {error}") from error
    return specs


def specs_in(module: ModuleType) -> list[Spec]:
    """Return each `Op` at a module's top level, or in a list or dict there."""
    candidates: list[object] = []
    for member in vars(module).values():
        values = member.values() if isinstance(member, dict) else member
        candidates += values if isinstance(values, list | tuple | ValuesView) else [values]
    return [each for each in candidates if isinstance(each, Spec)]


def _specs_of_file(file: str, name: str) -> list[Spec]:
    """Return the specs of a `--spec` file: its benchmark problems, or else its `harness.Op`s.

    A Python file is imported as the module `name`. If that needs a GPU and there is none, it is
    imported again with a fake GPU.
    """
    if problem_files.is_described_problem(Path(file)):  # a folder, JSON or YAML, and not Python
        device = adapters.adapter_for(adapters.detect()).device
        files = problem_files.problem_files(Path(file))
        return [ProblemOp(problem_files.read_problem(each), device) for each in files]
    sys.path.append(str(Path(file).parent))
    try:
        module = _import_file(file, name)
    except Exception as error:
        if not may_need_gpu_to_import(error) or adapters.detect() != "cpu":
            raise
        with emulation.fake_gpu():
            module = _import_file(file, name)
    if specs := specs_in(module):
        return specs
    if kernelbench.is_problem(module):
        return [kernelbench.KernelBenchOp(module, file)]
    raise HarnessError(f"--spec {file} defines no harness.Op, and is no KernelBench problem")


def _import_file(file: str, name: str) -> ModuleType:
    """Import a Python file as the module `name`, with a fixed seed and tensors on the CPU."""
    import_spec = importlib.util.spec_from_file_location(name, file)
    if not Path(file).is_file() or import_spec is None or import_spec.loader is None:
        raise HarnessError(f"--spec {file}: no such Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(import_spec)
    # What the file prints must not mix with the command's own output.
    with reproducibly(), contextlib.redirect_stdout(sys.stderr):
        import_spec.loader.exec_module(module)
    return module
