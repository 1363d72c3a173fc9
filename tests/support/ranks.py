"""Runs the steps of a module in two processes on gloo."""

import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

import comfy_kitchen as ck


def outcomes_of(module, folder):
    """For each rank, "passed" or a traceback by the name of each step."""
    path = [str(Path(ck.__file__).parent.parent), str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path)), "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [subprocess.Popen([sys.executable, "-m", module.__name__, rank, folder], env=environment) for rank in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


def serve(steps):
    """What each of the two processes does. A step is a function and its arguments."""
    rank, folder, outcomes = int(sys.argv[1]), Path(sys.argv[2]), {}
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("cpu:gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=90))
    for name, (step, *arguments) in steps.items():
        try:
            step(*arguments)
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
