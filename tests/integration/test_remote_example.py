"""The example with several uvicorn workers, against `apportion serve`."""

import asyncio
import itertools
import re
import subprocess
import sys
from pathlib import Path

import httpx

from tests.serving import environment, serving

WORKERS = 2
UVICORN = [sys.executable, "-m", "uvicorn", "examples.workers.app:app", "--port", "0", "--no-access-log"]


async def test_workers_share_the_gpus():
    with (
        serving("--capacity", "gpu=4", "--lease-ttl", 2, token="secret") as server,
        subprocess.Popen(
            [*UVICORN, "--workers", str(WORKERS), "--timeout-worker-healthcheck", "60"],
            cwd=Path(__file__).parents[2],
            env=environment("secret") | {"APPORTION_URL": server.url},
            stderr=subprocess.PIPE,
            text=True,
        ) as web,
    ):
        try:
            log = ""
            while log.count("startup complete") < WORKERS:
                log += (line := web.stderr.readline())
                assert line and "ERROR" not in line, log
            url = re.search(r"http://\S+", log)[0]
            runs = []
            async with httpx.AsyncClient(
                base_url=url, headers={"Connection": "close"}, timeout=60, trust_env=False
            ) as http:
                while len({run["worker"] for run in runs}) < WORKERS:
                    answers = await asyncio.gather(*(http.get(f"/infer?tenant={n % 3}") for n in range(24)))
                    runs += [answer.raise_for_status().json() for answer in answers]
                assert (await http.get("/infer?tenant=")).status_code == 400
        finally:
            web.terminate()
    assert {run["gpu"] for run in runs} <= {0, 1, 2, 3}
    for before, after in itertools.pairwise(sorted(runs, key=lambda run: (run["gpu"], run["started"]))):
        assert before["gpu"] != after["gpu"] or before["ended"] <= after["started"]
