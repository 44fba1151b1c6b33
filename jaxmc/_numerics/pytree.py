"""Registering classes that can stand in for one another, such as two losses, as pytrees."""

import dataclasses
from typing import Any, TypeVar

import jax

_Class = TypeVar("_Class", bound=type)


def register_variant(cls: _Class) -> _Class:
    """Like `jax.tree_util.register_dataclass`, but the class is part of the tree's structure.

    JAX takes the structures of two registered dataclasses with like fields for equal. Whenever
    their hashes collide in a cache, `jit` then runs the code of one for the other: the sum hinge
    for the max hinge, say.
    """
    fields = dataclasses.fields(cls)
    static = [field.name for field in fields if field.metadata.get("static")]
    data = [field.name for field in fields if field.name not in static]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in data], (cls, *(getattr(node, n) for n in static))

    def with_keys(node: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, fixed = flatten(node)
        return list(zip(map(jax.tree_util.GetAttrKey, data), children, strict=True)), fixed

    def unflatten(fixed: Any, children: Any) -> Any:
        return cls(**dict(zip([*static, *data], [*fixed[1:], *children], strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, flatten)
    return cls
