import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]


def numbers_from(example, server, folder, pattern):
    command = [sys.executable, ROOT / "examples" / f"{example}.py", server.address]
    output = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [float(number) for number in re.findall(pattern, output)]


def test_the_random_walk_example_learns_and_draws(server, tmp_path):
    assert max(numbers_from("random_walk", server, tmp_path, r"error (\S+)")) < 0.12
    assert (tmp_path / "random_walk.png").read_bytes().startswith(b"\x89PNG")


def test_on_the_cliff_sarsa_earns_more_while_exploring_and_q_learning_when_greedy(server, tmp_path):
    sarsa, sarsa_greedy, q_learning, q_greedy = numbers_from("cliff_walking", server, tmp_path, r"-\d+")
    assert (sarsa > q_learning, sarsa_greedy < q_greedy == -13) == (True, True)


def test_a_log_of_random_moves_teaches_the_way_across_the_lake(server, tmp_path):
    # The random moves themselves cross 1% of the time, and the best policy 74%.
    assert numbers_from("learn_from_log", server, tmp_path, r"(\d+)% cross")[-1] >= 40
