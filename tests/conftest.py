import signal
import uuid

import grpc
import pytest
from hypothesis import settings

import bellwire
import databases
from servers import Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared by all tests that leave it running. It takes a GPU where there is one."""
    shared = Server(tmp_path_factory.mktemp("server") / "data").start()
    yield shared
    assert shared.stop() == 0
    assert "Traceback" not in shared.log.read_text()


@pytest.fixture
def own_server(tmp_path):
    own = Server(tmp_path / "data").start()
    yield own
    own.stop(signal.SIGKILL)


@pytest.fixture(scope="session")
def client(server):
    with bellwire.connect(server.address) as connected:
        yield connected


@pytest.fixture(scope="session")
def channel(server):
    """For calls as a client in another language would make them."""
    with grpc.insecure_channel(server.address) as opened:
        yield opened


@pytest.fixture
def new_run(client):
    """Its runs have actor_critic, which rests between batches. `rule=None` asks for the server's default."""
    names = []

    def create(observation_space=None, action_space=None, **settings):
        names.append(uuid.uuid4().hex)
        spaces = observation_space or bellwire.Box(shape=(2,)), action_space or bellwire.Discrete(2)
        usual = {"seed": 0} if "preset" in settings else {"seed": 0, "rule": "actor_critic"}
        return client.create_run(names[-1], *spaces, **usual | settings)

    yield create
    for run in client.runs():
        if run.name in names:
            client.delete_run(run.name)


@pytest.fixture(scope="session")
def postgres():
    if not databases.PROGRAMS:
        pytest.skip("BELLWIRE_TEST_POSTGRES does not name PostgreSQL's bin folder")
    started = databases.Postgres()
    yield started
    started.remove()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/runs.db"
    return request.getfixturevalue("postgres").new_database()
