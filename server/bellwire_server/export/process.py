"""The child process of an `Exporter`. It exports until its connection to the server, on stdin, closes."""

import contextlib
import logging
import os
import sys
from multiprocessing.connection import Connection

import grpc
import torch

from bellwire.errors import Error
from bellwire_server import devices
from bellwire_server.export import onnx
from bellwire_server.options import start_log


def main() -> None:
    start_log(os.environ.get("BELLWIRE_LOG_FORMAT", "text"))
    devices.enter(torch.device("cpu"))
    with Connection(os.dup(sys.stdin.fileno())) as server, contextlib.suppress(EOFError, ConnectionError):
        while True:
            spec, weights, version = server.recv()
            result: bytes | Error
            try:
                result = onnx.export(spec, weights, version)
            except Error as error:
                result = error
            except Exception as error:
                logging.getLogger(__name__).exception("An export failed")
                result = Error(grpc.StatusCode.INTERNAL, f"the export failed: {error}")
            server.send(result)


if __name__ == "__main__":
    main()
