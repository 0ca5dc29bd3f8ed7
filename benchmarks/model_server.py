"""Calls a second from one worker to a server that takes 100 ms, beside a bare asyncio loop.

python benchmarks/model_server.py
"""

import asyncio
import multiprocessing
import socket
import statistics
import tempfile
import time

import aiohttp
from aiohttp import web

import shardmr as smr

CALLS, SAMPLES, SECONDS = 256, 30_000, 0.1


def serve(listener: socket.socket) -> None:
    async def answer(request: web.Request) -> web.Response:
        prompt = await request.read()
        await asyncio.sleep(SECONDS)
        return web.Response(body=prompt.upper())

    app = web.Application()
    app.router.add_post("/", answer)
    web.run_app(app, sock=listener, print=None, access_log=None, backlog=4096)


class Ask:
    def __init__(self, url: str) -> None:
        self.url, self.session = url, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def __aenter__(self) -> "Ask":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def __call__(self, sample: dict) -> dict:
        async with self.session.post(self.url, data=sample["txt"]) as reply:
            return {"answer.txt": await reply.read()}


async def bare(url: str, prompts: list[dict]) -> None:
    async def work() -> None:
        for prompt in rest:
            await ask(prompt)

    rest = iter(prompts)
    async with Ask(url) as ask:
        await asyncio.gather(*(work() for _ in range(CALLS)))


def main() -> None:
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    url, prompts = f"http://127.0.0.1:{listener.getsockname()[1]}/", [{"txt": b"prompt %d" % n} for n in range(SAMPLES)]
    (server := multiprocessing.Process(target=serve, args=[listener], daemon=True)).start()
    with tempfile.TemporaryDirectory() as folder:
        here = {"client": "inline", "progress": False, "existing": "overwrite"}
        stored = smr.from_items(prompts, samples_per_shard=SAMPLES).write(f"{folder}/in", **here).dataset
        asked = stored.map(Ask, CALLS, init_kwargs={"url": url})
        candidates = {
            "a bare loop": lambda: asyncio.run(bare(url, prompts)),
            "a loop": lambda: sum(1 for _ in asked),
            "a job's task": lambda: asked.write(f"{folder}/out", **here),
        }
        rates: dict[str, list[float]] = {name: [] for name in candidates}
        for _ in range(3):
            for name, run in candidates.items():
                started = time.perf_counter()
                run()
                rates[name].append(SAMPLES / (time.perf_counter() - started))
    for name, own in rates.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(own, rates["a bare loop"], strict=True))
        print(f"{name}: {statistics.median(own):,.0f} calls a second, {ratio:.2f} of the bare loop's")
    server.terminate()


if __name__ == "__main__":
    main()
