"""Values survive the exchange between processes, and a message can neither import nor call anything."""

import json
import pickle
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jboxseg.errors import UserError
from jboxseg.structures.classes import Classes
from jboxseg.training.messages import decode_message, encode_message
from jboxseg.training.state import TrainState
from tests.tiny import make_tiny_config


def test_plain_values_and_records_round_trip():
    value = {
        "config": make_tiny_config("data"),
        (1, "caf\udce9"): [None, True, 2**70, float("inf"), b"\0\xff", Path("a/b"), {1}, ()],
        3: [Classes(("star",)), np.int64(7)],
    }
    decoded = decode_message(encode_message(value) + bytes(100))
    assert decoded == value and repr(decoded) == repr(value)


def test_a_train_state_round_trips():
    params = {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3).T, "half": np.ones(2, jnp.bfloat16)}
    variables = {"params": params, "empty": np.zeros((0, 4), bool)}
    state = TrainState(np.array(3), np.ones(2, np.uint32), variables, optax.adamw(0.1).init(params), None, np.array(0))
    decoded = decode_message(encode_message(state))
    assert jax.tree.structure(decoded) == jax.tree.structure(state)
    chex.assert_trees_all_equal(decoded, jax.device_get(state), strict=True)


@pytest.mark.parametrize("value", [print, np.array([print]), object()])
def test_other_types_cannot_be_sent(value):
    with pytest.raises(TypeError, match="cannot exchange"):
        encode_message(value)


@pytest.mark.parametrize(
    "tree",
    [
        ["record", "this", "s", []],
        ["record", "builtins", "print", ["text"]],
        ["record", "jboxseg.runs.directory", "RunDirectory", ["run"]],
        ["record", "jboxseg.structures.classes", "Classes", []],
        ["array", "object", [1], 0],
    ],
)
def test_a_message_that_names_anything_else_is_rejected(tree):
    header = json.dumps([tree, [8]]).encode()
    with pytest.raises(UserError, match="invalid message"):
        decode_message(len(header).to_bytes(8) + header + bytes(8))
    assert "this" not in sys.modules


def test_a_pickle_is_rejected():
    with pytest.raises(UserError, match="invalid message"):
        decode_message(pickle.dumps((1, None)))
