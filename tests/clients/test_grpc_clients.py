import signal
import socket
import subprocess
import time
import tomllib
import uuid

import numpy as np
import pytest
from grpc_drivers import CLIENTS, Driver, command
from grpc_stand_in import COUNT, RUN_ID, StandIn
from remembering import remembering

import bellwire
from bellwire import Box, Discrete, tensors
from bellwire.agents import FIRST, MID, TERMINATED, TRUNCATED
from bellwire.v1 import run_service_pb2, run_service_pb2_grpc
from bellwire_server.rpc import access
from helpers import eventually, invalid, refused
from servers import Server

LANGUAGES = "typescript", "cpp"
ACTIONS = "0", "1"
only_typescript = pytest.mark.parametrize("language", ["typescript"])


@pytest.fixture(params=LANGUAGES)
def language(request):
    return request.param


@pytest.fixture
def start():
    started = []

    def start(language, run, *lines):
        started.append(Driver(language, run))
        started[-1](*lines)
        return started[-1]

    yield start
    assert [driver.finish() for driver in started] == [0] * len(started)


@pytest.fixture
def run(new_run):
    return new_run(rule="td", critic="q", learning="manual")


@pytest.fixture
def driver(start, language, server, run):
    return start(language, run.name, f"connect {server.address}", "open")


@pytest.fixture
def stand_in():
    started = StandIn()
    yield started
    started.server.stop(0).wait()


@pytest.fixture
def watched(stand_in, start, language):
    return start(language, "any", f"connect {stand_in.address}", "open")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """On loopback, with the secrets that a server makes for other addresses."""
    folder = tmp_path_factory.mktemp("guarded")
    access.arrange("0.0.0.0:0", folder, None, None, None, plaintext=False)
    certificate, key, tokens = (folder / name for name in ("certificate.pem", "key.pem", "tokens.toml"))
    server = Server(folder / "data", "--tls-cert", certificate, "--tls-key", key, "--tokens", tokens).start()
    server.certificate, server.tokens = certificate, tomllib.loads(tokens.read_text())
    with bellwire.connect(server.address, token=server.tokens["admin"], tls=certificate) as client:
        client.create_run("game", Box(shape=(2,)), Discrete(2), rule="td", critic="q")
    yield server
    server.stop()


def test_the_example_trains_to_its_target(language, server, client):
    name, target = uuid.uuid4().hex, {"typescript": 0.8, "cpp": 15}[language]
    result = subprocess.run(
        [*command(language, "example"), server.address, name], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "sent a trajectory of 2 steps" in result.stdout
    # The uploaded trajectory has since become one of the last 100 episodes.
    assert client.run(name).info().mean_return >= 0.98 * target


def test_the_timer_steps_all_agents_and_prints_only_a_number(language, server, new_run):
    run = new_run(Box(shape=(4,)), learning="manual")
    place = [f"ADDRESS={server.address}", f"RUN={run.name}", "AGENTS=3", "STEPS=10"]
    assert int(subprocess.check_output(["make", "-s", "-C", CLIENTS / language, "time", *place])) > 0
    assert run.info().steps == 3 * (200 + 10)  # The warm-up is 200 steps.


def test_nested_masks_that_allow_one_action_get_that_action(language, start, server, channel):
    name = uuid.uuid4().hex
    answer = start(language, name, f"connect {server.address}")("nested")
    two, one, probabilities = answer.split(" | ")
    # `move` counts from -1, and the hands are a MultiDiscrete of (2, 3) and a MultiBinary of 1.
    assert (two, one, probabilities) == ("-1,1 1,2,0,1 1,0", "0 0,2 1", "1,0,0,0,0,1")
    made = run_service_pb2_grpc.RunServiceStub(channel).GetRun(run_service_pb2.GetRunRequest(run=name)).run
    assert (made.settings.gamma, made.settings.seed) == (0, 2**62 + 1)
    assert set(made.observation_space.dict.spaces["place"].box.low) == {-1}


def test_an_episode_goes_on_after_a_refused_step(driver, run):
    with refused("FAILED_PRECONDITION", "episode"):
        driver("step")
    driver("reset", "step")
    with invalid(r"shape \(3,\)"):
        driver("misshape")
    assert driver("step") in ACTIONS
    assert driver("terminate") == ""
    eventually(run.episodes)
    assert [(episode.total_reward, episode.length) for episode in run.episodes()] == [(1 + 1 + 2, 3)]


def test_an_unknown_run_and_closed_agents_are_errors(driver, start, language, server):
    with refused("NOT_FOUND", "nowhere"):
        start(language, "nowhere", f"connect {server.address}", "open")
    with refused("FAILED_PRECONDITION", "closed; open new ones"):
        driver("reset", "close", "close", "step")


@pytest.mark.parametrize(("stepped", "actions"), [(True, 2), (False, 50)])
def test_an_agent_of_a_deleted_run_teaches_no_new_run_of_that_name(driver, run, client, stepped, actions):
    if stepped:
        driver("reset")
    client.delete_run(run.name)
    new = client.create_run(run.name, run.observation_space, Discrete(actions))
    for line in ("step", "reset", "step"):
        with refused("NOT_FOUND", "is now another run"):
            driver(line)
    driver("open", "reset", "step")
    assert new.info().steps == 1


def test_uploads_queries_and_raw_stubs_agree_with_the_python_sdk(driver, run, client):
    assert driver("upload") == "2 1"
    assert int(driver("steps")) == run.info().steps == 3
    run.update()
    assert float(driver("value")) == pytest.approx(run.values([[0.5, -0.5]]).v[0], rel=1e-4)
    assert int(driver("list")) == len(client.runs())


def test_states_histories_arms_and_checkpoints_agree_with_the_python_sdk(start, language, server, client):
    run, version, value = remembering(client)
    driver = start(language, run.name, f"connect {server.address}")
    assert [float(word) for word in driver("recall old").split()] == [value, value]
    assert int(driver("serve old", "reset", "version")) == version


def test_messages_may_pass_grpcs_usual_four_mebibytes(start, language, server, new_run):
    run = new_run(hidden_layers=0)
    # A row takes 8 bytes of the request, and 16 of the reply.
    assert start(language, run.name, f"connect {server.address}")("large 600000") == "600000"


def test_a_takeover_trains_and_an_evaluation_counts_apart(start, language, server, new_run):
    run = new_run(rule="td", critic="q", learning="manual", intrinsic_weight=1)
    driver = start(language, run.name, f"connect {server.address}")
    driver("open", "reset", "take_over", "terminate", "open evaluate", "reset", "truncate")
    info = run.info()
    assert (info.steps, info.mean_return, info.evaluations, info.evaluation_return) == (2, 1 + 2, 1, 2)


def test_episodes_outlive_a_stop_and_a_kill_of_the_server_but_not_their_run(start, own_server):
    with bellwire.connect(own_server.address) as client:
        run = client.create_run("game", Box(shape=(2,)), Discrete(2), learning="manual")
        lines = f"connect {own_server.address}", "open", "reset", "step"
        drivers = [start(language, "game", *lines) for language in LANGUAGES]
        for how in (signal.SIGTERM, signal.SIGKILL):
            own_server.stop(how)
            for driver in drivers:
                driver.tell("step")
            own_server.start()
            assert all(driver.hear() in ACTIONS for driver in drivers)
        before = run.info()
        for driver in drivers:
            assert int(driver("version")) == before.version >= 10**9
            driver("step", "terminate")
        assert run.info().steps == before.steps + 2 * len(drivers)
        client.delete_run("game")
        client.create_run("game", run.observation_space, run.action_space)
        own_server.restart()
        for driver in drivers:
            with refused("NOT_FOUND", "has been deleted"):
                driver("reset")


def test_a_token_over_tls_gets_what_its_scope_allows(start, language, guarded):
    trusting = f"certificate {guarded.certificate}", "server_name bellwire"
    driver = start(language, "game", *trusting, f"connect {guarded.address}")
    with refused("UNAUTHENTICATED", "needs a token"):
        driver("open")
    driver(f"token {guarded.tokens['query']}", f"connect {guarded.address}", "open")
    with refused("PERMISSION_DENIED", "StepStream needs scope play"):
        driver("reset")
    assert driver(f"token {guarded.tokens['play']}", f"connect {guarded.address}", "open", "reset") in ACTIONS
    assert (driver("upload"), driver("list")) == ("2 1", "1")


def test_a_server_that_cannot_prove_its_name_is_not_called(start, language, guarded):
    driver = start(language, "game", "patience 0", f"token {guarded.tokens['play']}")
    with refused("UNAVAILABLE", "whether it needs TLS"):
        driver(
            f"certificate {guarded.certificate}", "server_name other", f"connect {guarded.address}", "list"
        )
    assert driver("server_name bellwire", f"connect {guarded.address}", "list") == "1"
    with invalid("path of a PEM certificate"):
        driver(f"certificate {guarded.folder}/none.pem", f"connect {guarded.address}")
    with invalid("printable ASCII"):
        driver("certificate", "token naïve", f"connect {guarded.address}")


def test_a_token_goes_in_the_clear_only_to_this_machine_or_on_request(start, language, stand_in):
    driver = start(language, "any", "patience 0", "token secret", f"connect {stand_in.address}", "open")
    # gRPC takes this for the same address, but the client takes it for another machine's.
    elsewhere = f"connect ipv4:{stand_in.address}"
    with refused("UNAVAILABLE", "TLS"):
        driver(elsewhere, "open")
    driver("plaintext", elsewhere, "open")
    local = ["127.0.0.1:1", "127.9.9.9:1", "[::1]:1", "localhost:1", "unix:/a/b"]
    others = ["0.0.0.0:1", "[::]:1", "localhost.example:1", "127.0.0.1.example:1", "127.0.0.256:1"]
    assert [address for address in local + others if driver(f"local {address}") == "yes"] == local


def test_a_proxy_in_the_environment_is_not_used(start, language, stand_in, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert start(language, "any", f"connect {stand_in.address}", "open")("reset") == "1"


def test_a_broken_or_refused_step_keeps_its_number_and_closing_leaves(watched, stand_in):
    watched("reset")
    stand_in.failures = ["UNAVAILABLE", "CANCELLED"]
    watched("step")
    stand_in.failures = ["INVALID_ARGUMENT"]
    with invalid("as ordered"):
        watched("step")
    watched("terminate", "close")
    *steps, last = stand_in.requests
    assert [request.sequence for request in steps] == [1, 2, 2, 2, 3, 3]
    assert steps[1] == steps[2] == steps[3]
    assert [request for request in stand_in.requests if request.leave] == [last]
    assert {request.simulator_id for request in steps} == {last.simulator_id}
    named = [(request.run_id, request.HasField("action_space")) for request in stand_in.requests]
    assert named == [("", True)] + [(RUN_ID, False)] * 6


def test_a_step_that_may_have_been_taken_is_followed_under_a_new_name(watched, stand_in):
    stand_in.failures = ["INTERNAL"]
    with refused("INTERNAL", "as ordered"):
        watched("reset")
    watched("reset")
    assert len({request.simulator_id for request in stand_in.requests}) == 2


def test_patience_runs_out(watched, stand_in):
    watched("patience 500", f"connect {stand_in.address}", "open", "reset")
    stand_in.server.stop(0).wait()
    began = time.monotonic()
    with refused("UNAVAILABLE", f"the server at {stand_in.address} is unavailable: "):
        watched("step")
    assert 0.5 <= time.monotonic() - began < 10


def test_a_resent_upload_keeps_its_id_and_the_next_has_another(watched, stand_in):
    stand_in.failures = ["UNAVAILABLE"]
    watched("upload")
    first, again, second = stand_in.requests
    assert first == again
    assert first.request_id not in ("", second.request_id)
    assert (first.HasField("version"), second.version) == (False, COUNT)


def test_counters_are_exact_to_64_bits(watched):
    assert int(watched("reset", "version")) == int(watched("steps")) == COUNT


def test_modes_endings_and_takeovers_reach_the_wire(watched, stand_in):
    watched("open realtime", "reset", "take_over", "terminate", "open evaluate", "reset", "truncate")
    steps = [request for request in stand_in.requests if not request.leave]

    def sent(request, field):
        return tensors.read(getattr(request, field), field).item()

    assert [sent(request, "kinds") for request in steps] == [FIRST, MID, TERMINATED, FIRST, TRUNCATED]
    assert [(step.realtime, step.evaluate) for step in steps] == 3 * [(True, False)] + 2 * [(False, True)]
    fields = "taken_actions", "overridden", "taken_log_probs", "intrinsic_rewards"
    assert [sent(steps[1], field) for field in fields] == [1, 1, -0.5, 0.25]
    assert not any(steps[2].HasField(field) for field in (*fields, "masks", "agent_ids"))


def test_actions_of_every_dtype_are_read(watched, stand_in):
    for dtype in tensors.CODES:
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            numbers = [max(limits.min, 1 - 2**53), min(limits.max, 2**53 - 1), 1]
        else:
            numbers = [0, 1] if dtype.kind == "b" else [-1.5, 2**-24, 65504]  # float16's least and most
        stand_in.actions = np.array(numbers, dtype)
        assert list(map(float, watched("reset").split(","))) == numbers, dtype


@only_typescript
def test_mistakes_that_encoding_would_hide_are_refused(language, driver):
    with invalid('no setting "learning_rate"; .* learningRate'):
        driver('create {"learning_rate": 0.1}')
    with invalid("setting horizon cannot be 1.5"):
        driver('create {"horizon": 1.5}')
    for rows in ("[[1, 2, 3], [4]]", '[["1", "2"]]', "[[1, null]]", "null"):
        with invalid("observations must be a typed array, or numbers"):
            driver(f"values {rows}")
    with invalid(r"shape \(3,\)"):
        driver("values [[1, 2, 3], [4, 5, 6]]")


@only_typescript
def test_steps_that_are_not_awaited_go_in_order(language, driver, run):
    assert driver("reset", "hurry") == "rejected,fulfilled,fulfilled"
    assert run.info().steps == 2
