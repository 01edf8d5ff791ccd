"""Runs the programs of the TypeScript and C++ clients, which `make build` in their folders has built.

A driver is given a run's name. It reads a command from each line and answers with a line:

- `token`, `certificate`, `server_name`, `plaintext` and `patience MS` set options for `connect ADDRESS`.
- `open [realtime|evaluate]` and `close` an agent, of a run that observes 2 floats and has 2 actions.
- `reset`, `step` (reward 1), `take_over` (reward 1), `terminate` and `truncate` (reward 2) give the action.
  `misshape` sends 3 floats, with reward 100.
- `version` is the agent's and `steps` the run's. `value` is that of (0.5, -0.5).
- `serve CHECKPOINT` opens an agent by its arm 1, and `recall CHECKPOINT` gives that arm's value after
  (1, 0), (0, 1) and (1, 1), first by states and then by a history.
- `upload` sends a trajectory of 2 steps and then a transition, and gives the counts that came back.
- `large ROWS` counts the policy's actions for so many rows, and `list` counts runs through a raw stub.
- `nested` makes the run with nested spaces, and gives what two agents and then one do under masks.
- `local ADDRESS` says whether a token may go there in the clear.
"""

import subprocess
from pathlib import Path

import grpc

import bellwire

CLIENTS = Path(__file__).parents[2] / "client"
CODES = {code.value[0]: code for code in grpc.StatusCode}


def command(language, program):
    built = {"typescript": f"dist/programs/{program}.js", "cpp": f"build/bellwire_{program}"}[language]
    path = CLIENTS / language / built
    assert path.exists(), f"{path} is missing; run make -C client/{language} build"
    return ["node", path] if language == "typescript" else [path]


class Driver:
    def __init__(self, language, run):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([*command(language, "driver"), run], text=True, **pipes)

    def __call__(self, *lines):
        """Returns the answer to the last. The client's error is raised as the Python SDK's."""
        for line in lines:
            self.tell(line)
            answer = self.hear()
        return answer

    def tell(self, line):
        print(line, file=self.process.stdin, flush=True)

    def hear(self):
        answer = self.process.stdout.readline()
        assert answer, "the driver died"
        if answer.startswith("error "):
            _, code, message = answer.split(" ", 2)
            raise bellwire.Error(CODES[int(code)], message)
        return answer.strip()

    def finish(self):
        """Returns its exit status. A client that keeps its program from ending fails here."""
        try:
            self.process.communicate(timeout=10)
        finally:
            self.process.kill()
        return self.process.returncode
