"""Times a step on a GPU beside PyTorch eager's. Both get their batches from host memory.

With --check, it checks the whole CUDA path instead, in under eight minutes and without a network.
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from fnmatch import fnmatch

import onward
from benchmarks.gpu_runner import FAILED, Check, run_checks, table
from benchmarks.workloads import WORKLOADS

STEPS, ROUNDS = 30, 7
PRECISIONS = ("fp32", "fp16", "bf16")
BUILT_IN = [name for name, each in WORKLOADS.items() if each.is_built_in]
# The slow ones first.
CHECKED_MODELS = ("resnet50", "xception", "resnet34", "resnet", "lstm", "transformer", "cnn", "mlp")
CHECK_COMMAND = [sys.executable, "-m", "benchmarks.gpu_checks"]
_TIMING_SHARE = 0.4  # of the budget, which the other checks cannot take


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=BUILT_IN)
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--device", default="cuda", help="cpu only tries this script out")
    parser.add_argument("--check", action="store_true", help="run the checks, and end with a table")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="the checks to run, by name")
    parser.add_argument(
        "--budget", type=float, default=460, metavar="SECONDS", help="for all checks together"
    )
    options = parser.parse_args(arguments)
    if options.check:
        if options.workloads != BUILT_IN or options.precision != "fp32":
            parser.error("with --check, choose by --only, as in --only 'parity * fp16'.")
        together, alone = planned_checks(options.device, options.only)
        if not together + alone:
            parser.error("no check has such a name.")
        return check(together, alone, options.budget)
    try:
        torch_for(options.device)
    except ImportError as error:
        parser.error(str(error))
    print(f"{'workload':14}{'PyTorch, ms':>12}{'Onward, ms':>12}{'ratio':>7}")
    for name in options.workloads:
        workload = WORKLOADS[name]
        steps = [make(workload, options.device, options.precision) for make in (torch_step, onward_step)]
        theirs, ours = median_seconds(steps, workload, ROUNDS, STEPS)
        print(f"{name:14}{theirs * 1e3:12.3f}{ours * 1e3:12.3f}{theirs / ours:7.2f}", flush=True)
    return 0


def planned_checks(device, patterns):
    """Those that may share the GPU, and those that are timed. Each names a function of `gpu_checks`."""
    together = [("host",), ("nccl",), ("failed_capture",)]
    together += [("tests", selection) for selection in ("learns", "two_gpus", "not (learns or two_gpus)")]
    together += [("digits", "cnn", precision) for precision in PRECISIONS] + [("digits", "resnet", "fp16")]
    together += [("resume", "fp32"), ("resume", "fp16")]
    together += [("parity", name, precision) for name in CHECKED_MODELS for precision in PRECISIONS]
    alone = [("step_time", name, "fp32") for name in BUILT_IN]
    alone += [("step_time", "resnet18", "fp16"), ("step_time", "resnet50", "fp16")]
    alone += [("step_time", "transformer", "bf16")]

    def chosen(calls, seconds, environment):
        checks = [
            Check(" ".join(call), [*CHECK_COMMAND, device, *call], seconds, environment) for call in calls
        ]
        return [each for each in checks if any(fnmatch(each.name, pattern) for pattern in patterns)]

    return chosen(together, 180, {"NVIDIA_TF32_OVERRIDE": "0", "OMP_NUM_THREADS": "2"}), chosen(alone, 60, {})


def check(together, alone, budget):
    deadline, reserved = time.monotonic() + budget, budget * _TIMING_SHARE if alone else 0
    outcomes = run_checks(together, deadline - reserved, at_once=min(max((os.cpu_count() or 2) // 2, 1), 8))
    outcomes += run_checks(alone, deadline)
    print(f"\n{table(outcomes)}")
    return int(any(outcome.status == FAILED for outcome in outcomes))


def median_seconds(steps, workload, rounds, count):
    """For each of `steps`. They take turns, and the first round warms up."""
    batches = list(workload.batches())
    times = [[seconds_per_step(step, batches, count) for step in steps] for _ in range(rounds + 1)][1:]
    return [statistics.median(side) for side in zip(*times, strict=True)]


def seconds_per_step(step, batches, count):
    start = time.perf_counter()
    losses = [step(*batch) for batch in itertools.islice(itertools.cycle(batches), count)]
    float(losses[-1])  # waits for the device
    return (time.perf_counter() - start) / count


def torch_for(device):
    import torch

    if device != "cpu" and not torch.cuda.is_available():
        raise ImportError("this PyTorch has no CUDA. Install a build of the same version that has.")
    # As ONNX Runtime does by default.
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    return torch


def onward_step(workload, device, precision):
    optimizer = (onward.optim.Adam if workload.uses_adam else onward.optim.SGD)(**workload.optimizer_settings)
    model = workload.onward_model()
    return onward.Trainer(model, "cross_entropy", optimizer, device=device, precision=precision).step


def torch_step(workload, device, precision):
    torch = torch_for(device)
    model, kind = workload.torch_model().to(device), torch.device(device).type
    rule, settings = torch.optim.Adam if workload.uses_adam else torch.optim.SGD, workload.optimizer_settings
    optimizer = rule(model.parameters(), fused=True, **settings)
    scaler = torch.amp.GradScaler(kind, enabled=precision == "fp16")
    narrow = torch.float16 if precision == "fp16" else torch.bfloat16

    def step(*batch):
        x, y = (torch.from_numpy(array).to(device, non_blocking=True) for array in batch)
        optimizer.zero_grad()
        with torch.autocast(kind, narrow, enabled=precision != "fp32"):
            loss = torch.nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step


if __name__ == "__main__":
    sys.exit(main())
