"""A gRPC echo, which is the least that a step could cost: 64 bytes each way on an open grpcio stream."""

import asyncio
import contextlib
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import uvloop

PATH = "/echo/Echo"


@contextlib.contextmanager
def server(kind):
    """Yields the address of a "sync" or an "aio" server in another process."""
    with subprocess.Popen(
        [sys.executable, __file__, kind], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        yield f"127.0.0.1:{int(process.stdout.readline())}"


@contextlib.contextmanager
def echo(kind="sync"):
    """Yields a function that makes one round trip, from a sync client."""
    requests = queue.SimpleQueue()
    with server(kind) as address, grpc.insecure_channel(address) as channel:
        replies = channel.stream_stream(PATH)(iter(requests.get, None))

        def round_trip():
            requests.put(bytes(64))
            next(replies)

        yield round_trip
        requests.put(None)
        list(replies)


def _bind(made, handle):
    handler = grpc.stream_stream_rpc_method_handler(handle)
    made.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("echo", {"Echo": handler})])
    print(made.add_insecure_port("127.0.0.1:0"), flush=True)
    return made


async def _serve_aio():
    async def handle(_, context):
        while (request := await context.read()) is not grpc.aio.EOF:
            await context.write(request)

    await (made := _bind(grpc.aio.server(), handle)).start()
    await asyncio.to_thread(sys.stdin.read)
    await made.stop(0)


if __name__ == "__main__":
    if sys.argv[1] == "aio":
        uvloop.run(_serve_aio())
    else:
        (made := _bind(grpc.server(ThreadPoolExecutor(260)), lambda requests, _: requests)).start()
        sys.stdin.read()
        made.stop(0)
