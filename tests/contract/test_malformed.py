"""Every call, with valid requests that have been damaged at random."""

import contextlib
import math

import numpy as np
import pytest
from google.protobuf import message_factory

from bellwire import (
    Box,
    Dict,
    Discrete,
    MultiDiscrete,
    Trajectory,
    Transitions,
    Tuple,
    batches,
    experience,
    settings,
    spaces,
)
from helpers import CALLS, call_with, state

PROPER = {
    "OK",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "ABORTED",
    "FAILED_PRECONDITION",
    "RESOURCE_EXHAUSTED",
}
NUMBERS = [
    0,
    1,
    2,
    3,
    7,
    -1,
    0.5,
    2**31 - 1,
    2**63 - 1,
    2**64 - 1,
    -(2**63),
    1e39,
    -1e308,
    math.nan,
    math.inf,
]
TEXTS = [
    "",
    "td",
    "q",
    "table",
    "retrace",
    "policy_gradient",
    "none",
    "sarsa",
    "x" * 300,
    "\0",
    "é\n",
    "../..",
]
RUNS = [
    (Box(shape=(2,)), Discrete(2), {"rule": "retrace", "intrinsic_weight": 0.1}),
    (MultiDiscrete([2, 2]), Discrete(2), {"rule": "monte_carlo"}),
    (Box(0, 9, (2,), "uint8"), Box(0, 1, ()), {"critic": "q"}),
    (Dict({"a": Discrete(2), "b": Box(shape=())}), Tuple([Discrete(2), Box(0, 1, ())]), {}),
    (Box(shape=(2,)), Discrete(2), {"preset": "agent57", "memory_size": 2, "hidden_size": 4}),
]


def valid(call, run, chosen, serial, random):
    request, two = message_factory.GetMessageClass(call.input_type)(), [[0, 1], [1, 1]]
    masks = two if isinstance(run.action_space, Discrete) else None
    seen, done, remembers = two, [1, 1], "memory_size" in chosen
    if isinstance(run.action_space, Tuple):
        seen, done, masks = {"a": [0, 1], "b": [1, 1]}, ([1, 1], [1, 1]), (two, None)
    for name in request.DESCRIPTOR.fields_by_name:
        columns = {
            "observations": seen,
            "taken_actions": done,
            "lengths": [1, 1] if remembers else None,
            "states": two if remembers else None,
            "kinds": [1, 1],
            "rewards": [0, 1],
            "agent_ids": [4, 5],
            "masks": masks,
        }
        plain = {
            "run": run.name,
            "sequence": 1,
            "checkpoint": "0" if call.name.endswith(("Run", "Checkpoint")) else "",
            "safetensors": run.weights() if name == "safetensors" else None,
        }
        plain |= dict.fromkeys(("simulator_id", "request_id", "transfer_id", "name"), f"{run.name}-{serial}")
        if name in columns:
            batches.write(getattr(request, name), columns[name], name)
        elif name in plain:
            setattr(request, name, plain[name])
        elif name.endswith("_space"):
            getattr(request, name).CopyFrom(spaces.to_message(getattr(run, name)))
        elif name == "settings":
            request.settings.CopyFrom(settings.to_message({"gamma": 0.9}))
        elif name == "experience":
            whole = [
                Trajectory(
                    seen,
                    batches.apply(lambda column: column[:1], done),
                    [1],
                    False,
                    [-1],
                    masks=masks,
                    episode="" if remembers else "e",
                )
            ]
            loose = Transitions(seen, done, [1, 1], seen, [0, 1], [-1, -1], masks=masks)
            experience.write(
                request.experience,
                whole if random.random() < 0.6 else loose,
                run.observation_space,
                run.action_space,
            )
    return request


def damage(message, random):
    def pick(options):
        return options[random.integers(len(options))]

    if not (fields := list(message.DESCRIPTOR.fields)):
        return
    field = pick([field for field, _ in message.ListFields()] * 3 + fields)
    value = getattr(message, field.name)
    if random.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        damage(value[pick([*sorted(value) * 9, *TEXTS])], random)
    elif field.message_type:
        damage(value.add() if field.is_repeated else value, random)
    else:
        new = pick(TEXTS if field.type == field.TYPE_STRING else NUMBERS)
        if field.type == field.TYPE_BYTES:
            new = pick([value[:-1], value * 2, random.bytes(len(value)), b"\xff" * len(value)])
        # What the field's type cannot hold cannot be sent.
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if not field.is_repeated:
                setattr(message, field.name, new)
            elif value and random.random() < 0.5:
                value[random.integers(len(value))] = new
            else:
                value.append(new)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_a_malformed_request_gets_a_proper_code_and_changes_nothing(client, channel, new_run, call):
    random, codes = np.random.default_rng(0), set()
    for observation_space, action_space, chosen in RUNS:
        run = new_run(observation_space, action_space, learning="manual", **chosen)
        for serial in range(
            40
            if {"experience", "observations", "observation_space", "safetensors"}
            & set(call.input_type.fields_by_name)
            else 6
        ):
            request = valid(call, run, chosen, serial, random)
            if call.name == "ExportOnnx":
                request.run += "?"  # An export that succeeds takes a second.
            for _ in range(random.integers(1, 4)):
                damage(request, random)
            content = bytearray(request.SerializeToString())
            if content and random.random() < 0.2:
                content[random.integers(len(content))] = random.integers(256)
            before = state(run)
            codes.add(code := call_with(channel, call, bytes(content)))
            assert code in PROPER, request
            if code != "OK":
                assert state(run) == before, request
            elif call.name == "DeleteRun":
                run = new_run(observation_space, action_space)
            elif call.name in ("CreateRun", "ForkRun"):
                client.delete_run(client.runs()[-1].name)
    assert codes != {"OK"} or not call.input_type.fields
