"""Registering classes that can stand in for one another, such as two losses, as pytrees."""

import dataclasses
import functools
from typing import Any, TypeVar

import jax

_Class = TypeVar("_Class", bound=type)
_VARIANTS: set[type] = set()
_STATIC_TYPES = {"bool", "int", "str", "None"}
HOST_ONLY = {"host_only": True}


def register_variant(cls: _Class) -> _Class:
    """Like `jax.tree_util.register_dataclass`, but the class is part of the tree's structure.

    JAX takes the structures of two registered dataclasses with like fields for equal. Whenever
    their hashes collide in a cache, `jit` then runs the code of one for the other: the sum hinge
    for the max hinge, say.

    An attribute is static if its field says so or is annotated `bool`, `int` or `str`, or if it
    holds a function. A field marked `HOST_ONLY` is no part of the tree, so it compiles nothing. It
    has its default again after `jit`, `vmap` or `tree.map`.
    """

    def with_keys(node: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        declared, children, static = _declared_static(cls), {}, []
        for name in declared | vars(node):
            if name in _host_only(cls):
                continue
            value = getattr(node, name)
            if declared.get(name, isinstance(value, int | str)):
                static.append((name, value))
            elif _holds_function(value):
                static.append((name, _ByIdentity(value)))
            else:
                children[name] = value
        keyed = [(jax.tree_util.GetAttrKey(name), child) for name, child in children.items()]
        return keyed, (cls, tuple(static), tuple(children))

    def unflatten(structure: Any, children: Any) -> Any:
        _, static, names = structure
        node: Any = object.__new__(cls)
        for name, value in (*static, *zip(names, children, strict=True)):
            object.__setattr__(node, name, value.held if type(value) is _ByIdentity else value)
        return node

    jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten)
    _VARIANTS.add(cls)
    return cls


@functools.cache
def _declared_static(cls: type) -> dict[str, bool]:
    def is_static(field: dataclasses.Field) -> bool:
        annotation = getattr(field.type, "__name__", str(field.type))
        return field.metadata.get("static", set(annotation.split(" | ")) <= _STATIC_TYPES)

    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {field.name: is_static(field) for field in fields}


@functools.cache
def _host_only(cls: type) -> set[str]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {field.name for field in fields if field.metadata == HOST_ONLY}


def _holds_function(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_function, value))
    return callable(value) and type(value) not in _VARIANTS


class _ByIdentity:
    """A callable object need not be hashable, or comparable."""

    def __init__(self, held: Any) -> None:
        self.held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.held is self.held

    def __hash__(self) -> int:
        return id(self.held)
