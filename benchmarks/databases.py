"""Starts a private PostgreSQL, from the programs in the folder that BELLWIRE_TEST_POSTGRES names."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import sqlalchemy

PROGRAMS = os.environ.get("BELLWIRE_TEST_POSTGRES")
# PostgreSQL refuses to run as root. Popen's `user` would fork, which can crash the child of a gRPC client.
AS_POSTGRES = ["setpriv", "--reuid", "postgres"] if os.geteuid() == 0 else []


class Postgres:
    def __init__(self):
        self.folder = tempfile.mkdtemp()
        if AS_POSTGRES:
            shutil.chown(self.folder, "postgres")
        self._run("initdb", "--username", "tests", "--no-sync", "--encoding", "UTF8", "--no-locale")
        self.start()

    def start(self):
        options = f"-c listen_addresses='' -c unix_socket_directories={self.folder}"
        self._run("pg_ctl", "start", "--wait", "--options", options, "--log", "log")

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode", "immediate")

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        engine = sqlalchemy.create_engine(self._url("postgres"), isolation_level="AUTOCOMMIT")
        with engine.connect() as connection:
            connection.exec_driver_sql(f"CREATE DATABASE {name}")
        engine.dispose()
        return self._url(name)

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder)

    def _url(self, name):
        return f"postgresql://tests:hunter2@/{name}?host={self.folder}"

    def _run(self, program, *arguments):
        command = [*AS_POSTGRES, Path(PROGRAMS, program), *arguments, "--pgdata", "data"]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)
