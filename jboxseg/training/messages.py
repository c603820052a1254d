"""Encodes the values that processes exchange, as a JSON header followed by raw array data.

Decoding imports nothing and runs no code of any class. A `NamedTuple` or dataclass is rebuilt by assigning its declared
fields, and only if it belongs to an already imported module of `_RECORD_PACKAGES`.
"""

import dataclasses
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jboxseg.errors import UserError

_HEADER_LENGTH_BYTES = 8
_RECORD_PACKAGES = ("jboxseg", "optax")
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_DTYPES = {dtype.name: dtype for dtype in map(np.dtype, (*"?bBhHiIqQefd", jnp.bfloat16))}


def encode_message(value: Any) -> bytes:
    """Supports JSON scalars, bytes, paths, numeric arrays, built-in collections and records of those.

    Raises:
        TypeError: for any other type.
    """
    buffers: list[bytes] = []

    def add_buffer(content: bytes) -> int:
        buffers.append(content)
        return len(buffers) - 1

    def encode(node: Any) -> Any:
        if isinstance(node, np.ndarray | np.generic | jax.Array) and node.dtype.name in _DTYPES:
            kind = "scalar" if isinstance(node, np.generic) else "array"
            return [kind, node.dtype.name, node.shape, add_buffer(np.asarray(node, _DTYPES[node.dtype.name]).tobytes())]
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, bytes):
            return ["bytes", add_buffer(node)]
        if isinstance(node, Path):
            return ["path", str(node)]
        if isinstance(node, Mapping):
            return ["dict", [[encode(key), encode(item)] for key, item in node.items()]]
        node_type = type(node)
        if node_type in _COLLECTIONS.values():
            return [node_type.__name__, [encode(item) for item in node]]
        if _find_record_type(node_type.__module__, node_type.__name__) is node_type:
            fields = [encode(getattr(node, name)) for name in _list_field_names(node_type)]
            return ["record", node_type.__module__, node_type.__name__, fields]
        raise TypeError(f"Processes cannot exchange a value of type {node_type.__module__}.{node_type.__qualname__}.")

    tree = encode(value)
    header = json.dumps([tree, [len(buffer) for buffer in buffers]]).encode()
    return b"".join([len(header).to_bytes(_HEADER_LENGTH_BYTES), header, *buffers])


def decode_message(message: bytes) -> Any:
    """Inverts `encode_message`, with device arrays as NumPy arrays. Padding after the message is ignored."""
    buffers: list[memoryview] = []

    def decode(node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case ["array" | "scalar" as kind, dtype_name, shape, index]:
                array = np.frombuffer(buffers[index], _DTYPES[dtype_name]).reshape(shape).copy()
                return array if kind == "array" else array[()]
            case ["bytes", index]:
                return bytes(buffers[index])
            case ["path", text]:
                return Path(text)
            case ["dict", items]:
                return {decode(key): decode(item) for key, item in items}
            case [kind, items] if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](map(decode, items))
            case ["record", module_name, name, fields] if record_type := _find_record_type(module_name, name):
                return _build_record(record_type, [decode(field) for field in fields])
        raise ValueError(f"unsupported value {str(node)[:100]}")

    try:
        offset = _HEADER_LENGTH_BYTES + int.from_bytes(message[:_HEADER_LENGTH_BYTES])
        tree, lengths = json.loads(message[_HEADER_LENGTH_BYTES:offset])
        for length in lengths:
            buffers.append(memoryview(message)[offset : offset + length])
            offset += length
        return decode(tree)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise UserError(
            f"Another process sent an invalid message ({error}). Install the same jboxseg version on every host."
        ) from error


def _find_record_type(module_name: str, name: str) -> type | None:
    module = sys.modules.get(module_name)
    candidate = vars(module).get(name) if module else None
    if not isinstance(candidate, type) or candidate.__module__.partition(".")[0] not in _RECORD_PACKAGES:
        return None
    is_named_tuple = issubclass(candidate, tuple) and hasattr(candidate, "_fields")
    return candidate if is_named_tuple or dataclasses.is_dataclass(candidate) else None


def _list_field_names(record_type: Any) -> list[str]:
    if issubclass(record_type, tuple):
        return list(record_type._fields)  # type: ignore[attr-defined]
    return [field.name for field in dataclasses.fields(record_type)]


def _build_record(record_type: Any, values: list[Any]) -> Any:
    fields = dict(zip(_list_field_names(record_type), values, strict=True))
    if issubclass(record_type, tuple):
        return tuple.__new__(record_type, values)
    record = object.__new__(record_type)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record
