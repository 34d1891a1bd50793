"""An asyncio echo server, and a client that checks it: once (`hold`) or for ever (`repeat`)."""

import asyncio
import random
import sys


async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.close()


async def serve(host: str, port: int) -> None:
    await (await asyncio.start_server(echo, host, port)).serve_forever()


async def check(host: str, port: int, rounds: int, role: str) -> None:
    reader, writer = await asyncio.open_connection(host, port)
    source = random.Random(port)
    while True:
        for turn in range(rounds):
            message = source.randbytes(300_000 if turn % 10 == 9 else source.randint(1, 200))
            writer.write(message)
            assert await reader.readexactly(len(message)) == message
        print("echoed", flush=True)
        if role == "hold":
            await asyncio.Event().wait()


role, host, port = sys.argv[1], sys.argv[2], int(sys.argv[3])
if role == "serve":
    asyncio.run(serve(host, port))
else:
    asyncio.run(check(host, port, int(sys.argv[4]), role))
