"""The CPU team, in a process of its own: OpenMP reads its environment once, and keeps its threads."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import json, os, torch, convstep

def step_of(side):
    shapes = [(1, side, 2, side, side), (1, side, 2, side, side), (side, side, 3, 3, 3), (side,)]
    return [torch.zeros(shape, dtype=torch.bfloat16) for shape in shapes]

def threads_started_by(step):
    before = len(os.listdir("/proc/self/task"))
    convstep.causal_conv3d_cache_step(*step)
    return len(os.listdir("/proc/self/task")) - before

small, large, mask = step_of(2), step_of(32), os.sched_getaffinity(0)
started = {"OMP_NUM_THREADS=1": threads_started_by(large)}
torch.set_num_threads(3)
os.sched_setaffinity(0, [min(mask)])
started["a mask of one CPU"] = threads_started_by(large)
os.sched_setaffinity(0, mask)
torch.set_num_threads(2)
started["a small call"] = threads_started_by(small)
started["unhindered"] = threads_started_by(large)

# PyTorch's team is larger than the one that convstep may use.
torch.set_num_threads(os.cpu_count() + 2)
values, seen = torch.zeros(1 << 20), set()
values.add_(1)
first = set(os.listdir("/proc/self/task"))
for _ in range(10):
    convstep.causal_conv3d_cache_step(*large)
    values.add_(1)
    seen |= set(os.listdir("/proc/self/task"))
started["between PyTorch's regions"] = len(seen - first)
print(json.dumps(started))
"""


def test_no_team_starts_unless_it_is_allowed_and_pays():
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "MKL_"))}
    started = json.loads(
        subprocess.check_output([sys.executable, "-c", PROGRAM], env={**environment, "OMP_NUM_THREADS": "1"})
    )
    unhindered = started.pop("unhindered")
    assert started.pop("between PyTorch's regions") == 0
    assert started == {"OMP_NUM_THREADS=1": 0, "a mask of one CPU": 0, "a small call": 0}
    if unhindered == 0:
        pytest.skip("this process may use one CPU, so no team could have started")
    assert unhindered == 1
