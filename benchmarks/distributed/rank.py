"""What each rank of a timing runs, and how a timing is started. Every rank has one thread."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.side import FAIR_ALLOCATOR
from benchmarks.workloads import SGD, WORKLOADS

WARM_UP_STEPS = 3


def measure(launcher, **job):
    """Rank 0's median `seconds` for a step, and for Onward the `bytes` that it sends in one."""
    command = [*launcher, sys.executable, "-W", "ignore", "-m", __name__, json.dumps(job)]
    environment = os.environ | FAIR_ALLOCATOR | {"OMP_NUM_THREADS": "1"}
    root = Path(__file__).parents[2]
    output = subprocess.run(command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(output.stdout.splitlines()[-1])


def on_this_host(ranks):
    from onward.runtime.distributed.launch import find_mpiexec

    return [find_mpiexec(), "-n", str(ranks)]


def _onward(workload, option="fp32", overlap=True, target="auto"):
    import onward
    from onward.runtime import current_world

    world = current_world()
    if not overlap:
        world._buckets._background = False
    settings = {"device": "cpu", "threads": 1, "dist_option": option, "target": target}
    trainer = onward.Trainer(workload.onward_model(), "cross_entropy", onward.optim.SGD(**SGD), **settings)
    return trainer.step, list(workload.batches()), world


def _torch(workload, store, channels_last):
    """DistributedDataParallel on gloo, with the settings that are fastest for a fixed model."""
    import torch

    from onward.runtime import current_world

    world = current_world()
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", rank=world.global_rank, world_size=world.world_size
    )
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = torch.nn.parallel.DistributedDataParallel(
        workload.torch_model().to(memory_format=layout), gradient_as_bucket_view=True, static_graph=True
    )
    optimizer = torch.optim.SGD(model.parameters(), fused=True, **SGD)

    def step(x, y):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    batches = [
        (torch.from_numpy(x).to(memory_format=layout), torch.from_numpy(y)) for x, y in workload.batches()
    ]
    return step, batches, world


def _run(workload, seconds, side="onward", **settings):
    step, batches, world = {"onward": _onward, "torch": _torch}[side](WORKLOADS[workload], **settings)
    feed = itertools.islice(itertools.cycle(batches), world.global_rank, None)

    def timed():
        start = time.perf_counter()
        step(*next(feed))
        return time.perf_counter() - start

    fastest = min(timed() for _ in range(WARM_UP_STEPS))
    steps, sent = world.share(max(round(seconds / fastest), 3))[0], world.bytes_sent
    times = [timed() for _ in range(steps)]
    # Under partialUpdate the steps differ, as the buckets do.
    typical = statistics.mean if settings.get("option") == "partialUpdate" else statistics.median
    if world.global_rank == 0:
        print(json.dumps({"seconds": typical(times), "bytes": (world.bytes_sent - sent) / steps}))


if __name__ == "__main__":
    _run(**json.loads(sys.argv[1]))
