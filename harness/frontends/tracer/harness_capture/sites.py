"""Where in the program a call is made: its `nn.Module`, its source line, and its pass.

All of this is read from Python's stack, since forward hooks would change what some modules do.
"""

import functools
import os
import sys
import sysconfig
import weakref
from collections.abc import Hashable, Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_module_registration_hook

_TRACER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OPTIMIZERS = os.path.join(_TORCH, "optim") + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_CALL_IMPL = torch.nn.Module._call_impl.__code__
_MOST_NODES = 200_000  # the autograd nodes whose sites are remembered
_SEEN = "__harness_has_seen_this_call__"  # put in a frame's locals, to count its call once


class CallSite(NamedTuple):
    """Where a call is made: the `nn.Module`'s name, the user's source line, and the pass."""

    module: str = ""
    file: str = ""
    line: int = 0
    phase: str = "forward"  # or "backward" or "optimizer"


@functools.cache
def _rank_as_users_file(file: str, folder: str) -> int:
    """Return how likely a file is the user's own.

    That is 0 for the tracer, torch and the standard library, 1 for an installed package, 3 for a
    file inside `folder`, and 2 for any other.
    """
    if file.startswith((_TRACER, _TORCH, "<frozen")):
        return 0
    if "-packages" + os.sep in file:
        return 1
    if file.startswith(_STANDARD_LIBRARY):
        return 0
    return 3 if os.path.abspath(file).startswith(folder + os.sep) else 2


def _is_forward(code: CodeType) -> bool:
    return code.co_name == "forward" and code.co_varnames[:1] == ("self",)


class CallSiteFinder:
    """Finds the site of each call.

    Attributes:
        model_calls: How many times the model has been called. If there are several outermost
            modules, it is the highest of their counts.
    """

    def __init__(self) -> None:
        self.model_calls = 0
        self._folder = os.getcwd()
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._outside_the_model: weakref.WeakSet[Any] = weakref.WeakSet()  # not in the root's tree
        self._owners: dict[int, tuple[weakref.ref[Any], str]] = {}  # by the id of a parameter
        self._calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._by_node: dict[int, CallSite] = {}  # by the number of a node in autograd's graph
        self._parents: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = (
            weakref.WeakKeyDictionary()
        )
        register_module_module_registration_hook(self._note_parent)

    def _note_parent(self, parent: torch.nn.Module, name: str, child: Any) -> None:
        """Remember the first module to which a module is added, for as long as that one lives."""
        if isinstance(child, Hashable) and child is not None and self._parent_of(child) is None:
            self._parents[child] = weakref.ref(parent)

    def _parent_of(self, module: torch.nn.Module) -> torch.nn.Module | None:
        return self._parents[module]() if module in self._parents else None

    def _model_of(self, module: torch.nn.Module) -> torch.nn.Module:
        """Return the outermost module that holds this one.

        It need not be on the stack: a model's `generate` calls its encoder directly, for example.
        """
        holders = [module]
        while (parent := self._parent_of(holders[-1])) is not None and parent not in holders:
            if holders[-1] not in parent.children():
                break
            holders.append(parent)
        return holders[-1]

    def here(self) -> CallSite:
        """Return the site of the running call. A backward call has that of its forward call."""
        node = torch._C._current_autograd_node()
        if node is None:
            site = self._from_stack()
            if site.phase == "forward":
                self._note_node(site)
            return site
        if hasattr(node, "variable"):  # it adds up a parameter's gradient
            site = self._from_stack()._replace(module=self.owner_among([node.variable]))
        else:
            # A write to a view makes further nodes after the op's own.
            numbers = range(node._sequence_nr(), node._sequence_nr() - 3, -1)
            site = next(filter(None, map(self._by_node.get, numbers)), None) or self._from_stack()
        return site._replace(phase="backward")

    def _note_node(self, site: CallSite) -> None:
        """Remember the site of autograd's newest node, which it makes before the call is seen."""
        self._by_node.setdefault(torch.autograd._get_sequence_nr() - 1, site)
        if len(self._by_node) > _MOST_NODES:
            self._by_node = dict(list(self._by_node.items())[_MOST_NODES // 2 :])

    def owner_among(self, tensors: Iterable[torch.Tensor]) -> str:
        """Return the module of the first of these tensors that is a parameter, if one is."""
        for tensor in tensors:
            parameter, name = self._owners.get(id(tensor), (None, ""))
            if parameter and parameter() is tensor:
                return name
        return ""

    def _from_stack(self) -> CallSite:
        """Return the module, source line and phase of the current call, from the Python stack.

        The line is the innermost one in the file that is most likely the user's. The phase is
        "optimizer" if `torch.optim` makes the call with no module or user's code in between.
        """
        frame: FrameType | None = sys._getframe(1)
        in_modules, best_rank, file, line, phase = [], 0, "", 0, "forward"
        while frame:
            code = frame.f_code
            if code is _CALL_IMPL or _is_forward(code):
                in_modules.append(frame)
            if (
                best_rank < 3
                and (rank := _rank_as_users_file(code.co_filename, self._folder)) > best_rank
            ):
                best_rank, file, line = rank, code.co_filename, frame.f_lineno
            if code.co_filename.startswith(_OPTIMIZERS) and not in_modules and best_rank < 2:
                phase = "optimizer"
            frame = frame.f_back
        return CallSite(self._module_name(in_modules), file, line, phase)

    def _module_name(self, frames: list[FrameType]) -> str:
        """Return the qualified name of the innermost module. The outermost has its class's name.

        `frames` runs from the innermost outwards. Each new forward call of the outermost module is
        also counted in `model_calls`.
        """

        def module_in(frame: FrameType) -> Any:
            module = frame.f_locals.get("self")
            return module if isinstance(module, torch.nn.Module) else None

        # Reading the locals of `forward` keeps its tensors alive, so `_call_impl` is preferred.
        calls = [frame for frame in frames if frame.f_code is _CALL_IMPL]
        outermost = next(filter(lambda f: module_in(f) is not None, reversed(frames)), None)
        if outermost is None:
            return ""
        root = module_in(outermost)
        if _SEEN not in outermost.f_locals and torch._C._current_autograd_node() is None:
            outermost.f_locals[_SEEN] = True
            self._calls[root] = self._calls.get(root, 0) + 1
            self.model_calls = max(self.model_calls, self._calls[root])
        if root not in self._names:
            self._name_all_in(root)
        for module in map(module_in, calls):
            if module not in self._names and module not in self._outside_the_model:
                self._name_all_in(root)  # it may have been added since
                self._outside_the_model.add(module)
            if module in self._names:  # any other is a helper of the module that calls it
                return self._names[module]
        return self._names[root]

    def _name_all_in(self, root: torch.nn.Module) -> None:
        """Name the modules and parameters of the model that `root` is, or is a part of."""
        for name, module in self._model_of(root).named_modules():
            self._names[module] = name or type(module).__name__
            for parameter in module.parameters(recurse=False):
                if not self.owner_among([parameter]):
                    self._owners[id(parameter)] = weakref.ref(parameter), self._names[module]
