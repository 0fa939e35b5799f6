"""Inputs that are objects, such as a dataclass of weights or an `nn.Module` that holds a KV cache.

Such an object is *opened*: it becomes a pytree node whose children are its attributes. Its tensors
are then inputs like any other, and each call gets a new object, so no call sees another's changes.

A solution's process never imports the problem, and so lacks the problem's classes. It is sent the
source of each such class, with the top-level definitions that the class uses and no others.
"""

import ast
import dataclasses
import functools
import linecache
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ...inputs.call import TensorArg
from .problem import MODULE_PREFIX, module_from


@dataclass(frozen=True)
class _ClassSource:
    """The name of one of a problem's classes, and the source of a module that defines it."""

    name: str
    source: str


@dataclass(eq=False)
class _OpenedObject:
    """A pytree node that flattens to an object's attributes, and unflattens to a new object."""

    object_class: type | _ClassSource
    attributes: dict[str, Any]

    def flatten(self) -> tuple[list[Any], Any]:
        given = self.object_class
        object_class = _defined(given) if isinstance(given, _ClassSource) else given
        return list(self.attributes.values()), (object_class, tuple(self.attributes))

    def flatten_with_keys(self) -> tuple[list[Any], Any]:
        values, context = self.flatten()
        return list(zip(map(pytree.GetAttrKey, self.attributes), values, strict=True)), context

    @staticmethod
    def unflatten(values: Any, context: Any) -> Any:
        """Return an object with these attributes. As with `copy.copy`, `__init__` does not run."""
        object_class, names = context
        if issubclass(object_class, tuple):  # a named tuple
            return object_class(*values)
        made = object.__new__(object_class)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(made, name, value)
        return made


pytree.register_pytree_node(
    _OpenedObject,
    _OpenedObject.flatten,
    _OpenedObject.unflatten,
    flatten_with_keys_fn=_OpenedObject.flatten_with_keys,
)


def opened(tree: Any, for_solution: bool = False) -> Any:
    """Return the pytree with a node for each object that holds tensors or is of a problem's class.

    Unflattening it, as `tree_map` does, gives real objects again. With `for_solution`, a problem's
    classes are given by their source, so that a solution's process can unpickle the tree.
    """

    def open_leaf(leaf: Any) -> Any:
        if (attributes := _attributes(leaf)) is None:
            return tuple(leaf) if isinstance(leaf, torch.Size) else leaf
        inside = opened(attributes, for_solution)
        its_class: type = type(leaf)
        if is_defined_by_a_problem(leaf):
            return _OpenedObject(_source_of(its_class) if for_solution else its_class, inside)
        leaves = pytree.tree_leaves(inside, is_leaf=lambda node: isinstance(node, _OpenedObject))
        must_open = any(isinstance(x, torch.Tensor | TensorArg | _OpenedObject) for x in leaves)
        return _OpenedObject(its_class, inside) if must_open else leaf

    return pytree.tree_map(open_leaf, tree, is_leaf=is_defined_by_a_problem)


def is_defined_by_a_problem(thing: Any) -> bool:
    """Return whether a problem's files define this class or function, or this object's class."""
    return str(getattr(thing, "__module__", "")).startswith(MODULE_PREFIX)


def _attributes(thing: Any) -> dict[str, Any] | None:
    """Return the attributes of a dataclass, a module or a problem's own object, or else None."""
    if isinstance(thing, tuple) and hasattr(thing, "_asdict"):
        return thing._asdict()
    if type(thing).__new__ is not object.__new__:  # as for an enum or a function
        return None
    if dataclasses.is_dataclass(thing) and not hasattr(thing, "__dict__"):
        return {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)}
    is_known = dataclasses.is_dataclass(thing) or isinstance(thing, torch.nn.Module)
    return getattr(thing, "__dict__", None) if is_known or is_defined_by_a_problem(thing) else None


@functools.cache
def _source_of(problem_class: type) -> _ClassSource:
    """Return the statements of a class's module that define it, and those that they depend on."""
    path = str(sys.modules[problem_class.__module__].__file__)
    statements = ast.parse("".join(linecache.getlines(path))).body
    # `from __future__ import annotations` and star imports are needed without being named.
    needed, kept = {problem_class.__name__, "annotations", "*"}, list[ast.stmt]()
    while new := [s for s in statements if s not in kept and needed & _names_bound_by(s)]:
        kept += new
        needed |= {node.id for s in new for node in ast.walk(s) if isinstance(node, ast.Name)}
    source = "\n".join(ast.unparse(statement) for statement in statements if statement in kept)
    return _ClassSource(problem_class.__name__, source)


def _names_bound_by(statement: ast.stmt) -> set[str]:
    """Return the names that a top-level import, definition or assignment gives a value to."""
    match statement:
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return {alias.asname or alias.name.partition(".")[0] for alias in aliases}
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            return {name}
        case ast.Assign() | ast.AnnAssign():
            names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            return {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return set()


@functools.cache
def _defined(sent: _ClassSource) -> type:
    """Run the source of a class, and return the class."""
    return getattr(module_from(sent.source, f"<the problem's class {sent.name}>"), sent.name)
