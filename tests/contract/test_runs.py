import math

import gymnasium as gym
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import bellwire
from bellwire import Box, Discrete
from helpers import invalid, refused


def test_a_run_is_created_found_listed_and_deleted(client):
    name = "../pôle'; DROP TABLE runs;--"
    client.create_run(name, Box(-1, 1, (3,)), Discrete(4, start=2))
    found = client.run(name)
    assert (found.observation_space, found.action_space) == (Box(-1, 1, (3,)), Discrete(4, start=2))
    assert name in [run.name for run in client.runs()]
    with refused("ALREADY_EXISTS", "already a run"):
        client.create_run(name, Discrete(2), Discrete(2))
    client.delete_run(name)
    for call in (
        found.info,
        found.checkpoint,
        lambda: found.values([[0, 0, 0]]),
        lambda: client.delete_run(name),
    ):
        with refused("NOT_FOUND", "no run"):
            call()


def test_settings_are_shown_resolved_and_zero_stays_zero(new_run):
    settings = new_run(gamma=0, lambda_=0, learning_rate=0, model="auto", vtrace=False).info().settings
    assert [settings[name] for name in ("gamma", "lambda_", "critic_learning_rate", "vtrace")] == [
        0,
        0,
        0,
        False,
    ]
    assert (settings["rule"], settings["model"], settings["learning"]) == ("actor_critic", "mlp", "auto")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gama": 0.9}, 'did you mean "gamma"'),
        ({"gamma": 1.5}, "gamma must be from 0 to 1"),
        ({"gamma": math.nan}, "gamma must be from 0 to 1"),
        ({"gamma": "0.9"}, "gamma must be a finite number"),
        ({"epochs": 1.5}, "whole number"),
        ({"epochs": 0}, "epochs must be from 1"),
        ({"rule": "ppo"}, "one of .*actor_critic"),
        ({"vtrace": 1}, "true or false"),
    ],
)
def test_a_bad_setting_is_refused_by_name_and_makes_no_run(client, settings, cause):
    with invalid(cause):
        client.create_run("bad", Discrete(2), Discrete(2), **settings)
    assert "bad" not in [run.name for run in client.runs()]


@pytest.mark.parametrize("name", ["", "x" * 129, "two\nlines", 7])
def test_a_bad_name_is_refused(client, name):
    with invalid("name"):
        client.create_run(name, Discrete(2), Discrete(2))


def test_spaces_and_models_that_cannot_be_served_are_refused(new_run):
    with invalid("must be a Box"):
        new_run(gym.spaces.Text(5))
    with invalid("use a float dtype"):
        new_run(action_space=Box(shape=(1,), dtype="int32"))
    with refused("RESOURCE_EXHAUSTED", "limit is 25,000,000"):
        new_run(Box(shape=(2**20,)), hidden_size=8192)


def test_health_and_reflection_answer(channel):
    check = health_pb2_grpc.HealthStub(channel).Check
    for service in ("", "bellwire.v1.LearningService"):
        assert (
            check(health_pb2.HealthCheckRequest(service=service)).status
            == health_pb2.HealthCheckResponse.SERVING
        )
    reflected = ProtoReflectionDescriptorDatabase(channel)
    assert {f"bellwire.v1.{name}Service" for name in ("Run", "Learning", "Query")} <= set(
        reflected.get_services()
    )
    assert reflected.FindFileContainingSymbol("bellwire.v1.StepRequest").name.endswith(
        "learning_service.proto"
    )


def test_a_closed_client_says_so(server):
    client = bellwire.connect(server.address)
    client.close()
    with refused("FAILED_PRECONDITION", "closed"):
        client.runs()
