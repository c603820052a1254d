"""Stores a tree of many small arrays as a few vectors, so that a GPU updates all of them in one kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_pytree_with_keys_class
@dataclass
class PackedTree:
    """A pytree whose leaves are one vector for each group. It is keyed by group name, like a dict."""

    vectors: dict[str, Any]
    layout: tuple[Any, tuple[tuple[str, tuple[int, ...]], ...]]
    """The original tree's structure, and each original leaf's group and shape."""

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.DictKey(group), vector) for group, vector in self.vectors.items()]
        return children, (tuple(self.vectors), self.layout)

    @classmethod
    def tree_unflatten(cls, metadata: Any, vectors: Any) -> "PackedTree":
        return cls(dict(zip(metadata[0], vectors, strict=True)), metadata[1])


def _is_packed(node: Any) -> bool:
    return isinstance(node, PackedTree)


def _concatenate(tree: Any, layout: Any) -> PackedTree:
    leaves, groups = jax.tree.leaves(tree), [group for group, _ in layout[1]]
    is_on_host = not isinstance(leaves[0], jax.core.Tracer)
    concatenate: Any = np.concatenate if is_on_host else jnp.concatenate
    vectors = {
        name: concatenate([leaf.ravel() for leaf, group in zip(leaves, groups, strict=True) if group == name])
        for name in sorted(set(groups))
    }
    # Without the barrier, XLA rewrites a reduction of the vector into one reduction for each leaf.
    return PackedTree(vectors if is_on_host else jax.lax.optimization_barrier(vectors), layout)


def _split(packed: PackedTree) -> Any:
    leaves, offsets = [], dict.fromkeys(packed.vectors, 0)
    for group, shape in packed.layout[1]:
        start = offsets[group]
        offsets[group] += math.prod(shape)
        leaves.append(packed.vectors[group][start : offsets[group]].reshape(shape))
    return jax.tree.unflatten(packed.layout[0], leaves)


def pack(tree: Any, template: Any, get_group: Callable[[tuple[str, ...]], str]) -> Any:
    """Packs each subtree of `tree` that has the structure of `template`. `get_group` takes a leaf's path."""
    leaves, structure = jax.tree.flatten_with_path(template)
    layout = structure, tuple((get_group(tuple(key.key for key in path)), leaf.shape) for path, leaf in leaves)

    def has_structure(node: Any) -> bool:
        return isinstance(node, dict) and structure == jax.tree.structure(node)  # type: ignore[operator]

    return jax.tree.map(
        lambda node: _concatenate(node, layout) if has_structure(node) else node, tree, is_leaf=has_structure
    )


def pack_leaves(tree: Any) -> PackedTree:
    """Packs all of `tree` into one vector."""
    leaves, structure = jax.tree.flatten(tree)
    return _concatenate(tree, (structure, tuple(("all", leaf.shape) for leaf in leaves)))


def pack_like(template: Any, tree: Any) -> Any:
    """Packs `tree` wherever `template` is packed."""
    return jax.tree.map(
        lambda node, value: _concatenate(value, node.layout) if _is_packed(node) else value,
        template,
        tree,
        is_leaf=_is_packed,
    )


def unpack(tree: Any) -> Any:
    """Replaces each `PackedTree` in `tree` by the tree that it holds."""
    return jax.tree.map(lambda node: _split(node) if _is_packed(node) else node, tree, is_leaf=_is_packed)
