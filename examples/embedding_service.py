"""A service on localhost: a line of text in, a line of JSON out. Waiting requests share a batch.

python examples/embedding_service.py 8765
echo "hello" | nc -N localhost 8765
"""

import json
import sys

import trio
from embed import MODEL, embed

import asyncinfer

MAX_LINE_BYTES = 1 << 16


async def main(port):
    async def serve(connection):
        unread = b""
        try:
            async for data in connection:
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    vector = await embed(runtime, line.decode(errors="replace"))
                    await connection.send_all(json.dumps(vector.tolist()).encode() + b"\n")
                if len(unread) > MAX_LINE_BYTES:
                    return
        except trio.BrokenResourceError:
            pass  # The client left.

    async with asyncinfer.Runtime(MODEL, max_batch=32) as runtime:
        await runtime.ready()
        listeners = await trio.open_tcp_listeners(port, host="127.0.0.1")
        print("listening on port", listeners[0].socket.getsockname()[1], flush=True)
        await trio.serve_listeners(serve, listeners)


trio.run(main, int(sys.argv[1]) if sys.argv[1:] else 8765)
