"""`make test-oldest` runs this on the SDK alone, at the oldest versions that it allows."""

import os
import subprocess
import sys

import pytest

SIMULATOR = """
import sys, bellwire

with bellwire.connect(sys.argv[1]) as client:
    spaces = bellwire.Box(shape=(2,)), bellwire.Discrete(2)
    run = client.create_run("alone", *spaces, rule="retrace", lambda_=0.5)
    with run.agent() as agent:
        agent.reset([0, 0])
        for _ in range(200):
            agent.step([0, 1], 1)
    episode = [bellwire.Trajectory([[0, 0], [1, 1]], [1], [5], True, [-1])]
    run.send(episode)
    assert run.targets(episode).targets == [5]
    assert run.update(episode).version == run.values([[0, 0]]).version
    assert (run.checkpoint().steps, run.info().settings["lambda_"]) == (201, 0.5)
    try:
        run.change(lambda_=7)
    except bellwire.Error as error:
        fields = error.fields
    assert fields == ("settings.lambda",)
    client.delete_run("alone")
assert not {"torch", "gymnasium", "sqlalchemy"} & set(sys.modules)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_the_sdk_alone_uses_a_server_in_under_80_megabytes(server):
    python = os.environ.get("BELLWIRE_TEST_OLDEST", sys.executable)
    result = subprocess.run([python, "-c", SIMULATOR, server.address], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) * 1024 < 80e6
