import signal
import subprocess
import sys


class Server:
    """A real server in another process."""

    def __init__(self, folder, *options):
        self.folder, self.options, self.address = folder, options, "127.0.0.1:0"
        self.log = folder.with_suffix(".log")

    def command(self):
        serve = [sys.executable, "-m", "bellwire_server", "serve", "--attached", "--log-level", "warning"]
        return [*serve, "--listen", self.address, "--data-dir", str(self.folder), *self.options]

    def start(self):
        """After the first time it comes back on the same port."""
        with self.log.open("a") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.process = subprocess.Popen(self.command(), text=True, **pipes)
        ready = self.process.stdout.readline()
        assert ready.startswith("listening on "), self.log.read_text()
        self.address = ready.split()[-1]
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        status = self.process.wait(60)
        self.process.stdin.close()
        self.process.stdout.close()
        return status

    def restart(self, how=signal.SIGTERM):
        self.stop(how)
        self.start()
