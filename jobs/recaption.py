"""Give each image a new caption, through an OpenAI-style endpoint such as vLLM's. It needs the `http` extra.

python jobs/recaption.py shards/ -o captions/ --url http://127.0.0.1:8000/v1 --model Qwen/Qwen2.5-VL-7B-Instruct

The key, if the server wants one, is OPENAI_API_KEY in each worker's environment. Only the captions are written, under the
images' keys, so `read("shards/").join("captions/")` copies no image. Run it again to resume, or with --retry-failed.
"""

import argparse
import asyncio
import base64
import os
import random
from typing import Any

import aiohttp

import shardmr as smr

TRIES, PASSING = 8, (408, 429, 500, 502, 503, 504)


class Caption:
    def __init__(self, url: str, model: str, prompt: str) -> None:
        self.url, self.model, self.prompt = f"{url.rstrip('/')}/chat/completions", model, prompt
        key = os.environ.get("OPENAI_API_KEY")
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), headers={"Authorization": f"Bearer {key}"} if key else {}
        )

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        image = {"url": f"data:image/jpeg;base64,{base64.b64encode(sample['jpg']).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": self.prompt}]
        reply = await self.ask({"model": self.model, "messages": [{"role": "user", "content": content}]})
        if (choice := reply["choices"][0]).get("finish_reason") == "length":
            raise ValueError("The caption was cut short.")
        return {"caption.txt": choice["message"]["content"]}

    async def ask(self, request: dict[str, Any]) -> Any:
        """Tries again when the server is busy or drops the connection."""
        for tries in range(1, TRIES + 1):
            pause = 0.1 * 2**tries
            try:
                async with self.session.post(self.url, json=request) as reply:
                    if reply.status == 200:
                        return await reply.json()
                    if reply.status not in PASSING or tries == TRIES:
                        raise ValueError(f"The server answered {reply.status}: {(await reply.text())[:200]}")
                    pause = (
                        max(pause, float(asked)) if (asked := reply.headers.get("Retry-After", "")).isdigit() else pause
                    )
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                if tries == TRIES:
                    raise
            await asyncio.sleep(pause * random.uniform(1, 1.5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("-o", "--out", required=True)
    parser.add_argument("--url", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompt", default="Describe this image in one sentence.")
    parser.add_argument("--calls", type=int, default=64, help="in flight, from each task")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for a sample, with all its tries")
    parser.add_argument("--max-failures", type=int, default=0)
    parser.add_argument("--retry-failed", action="store_true")
    args = parser.parse_args()

    server = {"url": args.url, "model": args.model, "prompt": args.prompt}
    captions = smr.read(args.shards).map(Caption, args.calls, init_kwargs=server, timeout=args.timeout)
    print(captions.write(args.out, max_failures=args.max_failures, retry_failed=args.retry_failed))


if __name__ == "__main__":
    main()
