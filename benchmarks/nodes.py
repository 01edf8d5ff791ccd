"""A Ray cluster whose nodes are process trees on loopback addresses, and Bellwire on it."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import network

HEAD = "127.0.0.2:6379"
# With its default settings, Ray takes half a minute to declare a node dead.
QUICK = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_failure_threshold": 4,
}


class Nodes:
    def __init__(self):
        if not network.is_isolated():
            raise RuntimeError(network.WHY_NOT)
        # The nodes and the servers that this process starts all inherit it.
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        self.folder, self.processes = tempfile.mkdtemp(prefix="ray"), {}
        head = (
            "--head",
            "--include-dashboard=false",
            "--temp-dir",
            self.folder,
            "--system-config",
            json.dumps(QUICK),
        )
        self.head = self._start(*head)

    def add(self, *options):
        """Returns the node's address."""
        return self._start("--address", HEAD, *options)

    def tree(self, address):
        root = psutil.Process(self.processes[address].pid)
        return [root, *root.children(recursive=True)]

    def kill(self, address):
        if self.processes[address].poll() is None:
            for process in self.tree(address):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.processes[address].wait()

    def close(self):
        for address in reversed(self.processes):
            self.kill(address)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self, *options):
        number = len(self.processes) + 2
        address, ports = f"127.0.0.{number}", 10_000 + 1000 * number
        command = [
            Path(sys.executable).with_name("ray"),
            "start",
            "--block",
            "--disable-usage-stats",
            "--num-cpus=0",
        ]
        command += [
            "--node-ip-address",
            address,
            f"--min-worker-port={ports}",
            f"--max-worker-port={ports + 999}",
        ]
        command += [f"--object-store-memory={2**28}", "--dashboard-agent-listen-port=0", *options]
        self.processes[address] = process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        )
        said = ""
        while "--block" not in said:
            said += (line := process.stdout.readline())
            assert line, said
        return address
