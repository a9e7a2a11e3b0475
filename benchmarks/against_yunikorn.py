"""The five workloads through `apportion replay --time`, each in a process of its own, beside YuniKorn's times."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from operator import itemgetter
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from benchmarks.workloads import generate, yardstick

PEER = json.loads(Path(generate.__file__).with_name("peer.json").read_text())["workloads"]
SCALES = (1, 0.1)


def write_workload(folder: str, name: str, scale: float, seed: int) -> Path:
    path = Path(folder, f"{name}-{scale}.json")
    with path.open("w") as file:
        command = [sys.executable, generate.__file__, name, "--scale", str(scale), "--seed", str(seed)]
        subprocess.run(command, stdout=file, check=True)
    return path


def replay(path: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "apportion.adapters.cli.main", "replay", "--time", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        result: dict[str, Any] = json.loads(process.stdout.read())
        usage = os.wait4(process.pid, 0)[2]
    return result | {"megabytes": usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)}


def report(seed: int, runs: int) -> None:
    """The runs go round the workloads, so that a slow minute of the machine does not spoil all of one's."""
    results: defaultdict[tuple[str, float], list[dict[str, Any]]] = defaultdict(list)
    units = []
    with tempfile.TemporaryDirectory() as folder:
        paths = {(name, scale): write_workload(folder, name, scale, seed) for name in PEER for scale in SCALES}
        for name in [*generate.WORKLOADS] * runs:
            units.append(yardstick.best_seconds(1))
            for scale in SCALES:
                results[name, scale].append(replay(paths[name, scale]))
    unit = min(units)
    print(f"yardstick {unit:.3f} s (median {median(units):.3f}, worst {max(units):.3f})")
    print(
        "workload  seconds  worst  yardsticks  YuniKorn's  times faster  growth (YuniKorn's)   MB  allocated, victims"
    )
    ratios = []
    for name in generate.WORKLOADS:
        full, tenth = (min(results[name, scale], key=itemgetter("seconds")) for scale in SCALES)
        worst = max(result["seconds"] for result in results[name, 1])
        peer, ours = PEER[name]["1"], full["seconds"] / unit
        ratios.append(peer["yardsticks"] / ours)
        growth = f"{full['seconds'] / tenth['seconds']:.1f} ({peer['seconds'] / PEER[name]['0.1']['seconds']:.0f})"
        counts = f"{full['allocated']}, {full['preempted']} ({peer['allocated']}, {peer['preempted']})"
        print(
            f"{name:8} {full['seconds']:8.2f} {worst:6.2f} {ours:11.2f} {peer['yardsticks']:11.1f} {ratios[-1]:13.1f} "
            f"{growth:>20} {full['megabytes']:4.0f}  {counts}"
        )
    print(f"geometric mean: {geometric_mean(ratios):.1f} times faster\n")
