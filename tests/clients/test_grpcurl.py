import json
import re
import subprocess
from pathlib import Path

from bellwire import Box, Discrete

MANUAL = Path(__file__).parents[2] / "docs" / "simulators.md"


def test_the_grpcurl_command_in_the_manual_works_as_typed(server, client):
    client.create_run("maze", Box(shape=(3,)), Discrete(4))
    (command,) = re.findall(r"```sh\n(grpcurl.*?)```", MANUAL.read_text(), re.DOTALL)
    command = command.replace("127.0.0.1:50057", server.address)
    reply = json.loads(subprocess.run(["sh", "-c", command], stdout=subprocess.PIPE, check=True).stdout)
    assert (reply["actions"]["dtype"], reply["actions"]["shape"]) == ("DTYPE_INT64", ["1"])
