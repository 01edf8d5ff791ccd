"""The floor under a step: 64 bytes there and back on an open grpcio stream, sync at both ends."""

import contextlib
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc


@contextlib.contextmanager
def echo():
    """Yields a function that makes one round trip to a server in another process."""
    with subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        requests = queue.SimpleQueue()
        with grpc.insecure_channel(f"127.0.0.1:{int(process.stdout.readline())}") as channel:
            replies = channel.stream_stream("/echo/Echo")(iter(requests.get, None))

            def round_trip():
                requests.put(bytes(64))
                next(replies)

            yield round_trip
            requests.put(None)
            list(replies)


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(2))
    handler = grpc.stream_stream_rpc_method_handler(lambda requests, _: requests)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("echo", {"Echo": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()
    server.stop(0)
