"""Runs a command in a network namespace that has only loopback, where one can be made.

Ray contacts cloud metadata addresses by default, so it is started nowhere else.
"""

import os
import socket
import subprocess
import sys

WHY_NOT = (
    "Ray is started only in a network namespace with no route out, and unshare and ip could not make one"
)


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolated(*command):
    """Wraps the command in a namespace if it can. It may not, so check `is_isolated` before starting Ray."""
    rights = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    prefix = ["unshare", *rights, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    possible = subprocess.run(["env", *prefix, "true"], stderr=subprocess.DEVNULL).returncode == 0
    return [*prefix * possible, *map(str, command)]


if __name__ == "__main__":
    command = isolated(*sys.argv[1:])
    os.execvp(command[0], command)
