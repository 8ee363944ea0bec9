"""Times a step on a GPU beside PyTorch eager's. Both get their batches from host memory.

With --check, it checks the whole CUDA path instead, on both targets and without a network.
With --estimate, it counts the kernels and the memory traffic of two large steps, and needs no GPU.
"""

import argparse
import os
import shutil
import sys
import time
from fnmatch import fnmatch

from benchmarks.gpu import estimate
from benchmarks.gpu.checks import SANITIZER
from benchmarks.gpu.runner import FAILED, Check, run_checks, table
from benchmarks.gpu.timing import median_seconds, onward_step, torch_for, torch_step
from benchmarks.workloads import WORKLOADS

STEPS, ROUNDS = 30, 7
PRECISIONS = ("fp32", "fp16", "bf16")
BUILT_IN = [name for name, each in WORKLOADS.items() if each.is_built_in]
# The slow ones first.
CHECKED_MODELS = ("resnet50", "xception", "resnet34", "resnet", "lstm", "transformer", "cnn", "mlp")
SMALL_MODELS = ("resnet", "xception", "lstm", "transformer", "cnn", "mlp")
TARGETS = ("native", "portable")
CHECK_COMMAND = [sys.executable, "-m", "benchmarks.gpu.checks"]
# The libraries ask CUDA for things that may fail, and Triton's processes use no GPU.
_SANITIZER_FLAGS = (
    *("--error-exitcode", "9", "--padding", "256", "--require-cuda-init", "no"),
    *("--report-api-errors", "no", "--target-processes", "application-only"),
)
_SHARED = {"NVIDIA_TF32_OVERRIDE": "0", "OMP_NUM_THREADS": "2"}
_TIMING_SHARE = 0.5  # of the budget, which the other checks cannot take


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=BUILT_IN)
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--device", default="cuda", help="cpu only tries this script out")
    parser.add_argument("--check", action="store_true", help="run the checks, and end with a table")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="the checks to run, by name")
    parser.add_argument(
        "--budget", type=float, default=1800, metavar="SECONDS", help="for all checks together"
    )
    parser.add_argument("--estimate", action="store_true", help="count kernels and bytes, without a GPU")
    parser.add_argument("--json", action="store_true", help="with --estimate, print the totals as JSON")
    options = parser.parse_args(arguments)
    if options.estimate:
        estimate.report(as_json=options.json)
        return 0
    if options.json:
        parser.error("--json goes with --estimate.")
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
        theirs, ours = median_seconds(steps, list(workload.batches()), ROUNDS, STEPS)
        print(f"{name:14}{theirs * 1e3:12.3f}{ours * 1e3:12.3f}{theirs / ours:7.2f}", flush=True)
    return 0


def planned_checks(device, patterns):
    """Those that may share the GPU, and those that are timed. Each names a function in checks.py."""

    def planned(calls, target=None, seconds=300, environment=_SHARED, launcher=()):
        for function, *arguments in calls:
            name = " ".join([function, *filter(None, [target]), *arguments])
            command = [*launcher, *CHECK_COMMAND, device, function, *arguments]
            if any(fnmatch(name, pattern) for pattern in patterns):
                yield Check(name, command, seconds, environment | {"ONWARD_TARGET": target or "portable"})

    selections = [f"learns and {target}" for target in TARGETS] + ["two_gpus", "not (learns or two_gpus)"]
    together = [
        *planned([("host",), ("nccl",), ("failed_capture",), *(("tests", each) for each in selections)])
    ]
    sanitizer = [SANITIZER, *_SANITIZER_FLAGS] if shutil.which(SANITIZER) else []
    together += planned([("sanitizer", name) for name in SMALL_MODELS], "native", launcher=sanitizer)
    calls = [("digits", "cnn", precision) for precision in PRECISIONS] + [("digits", "resnet", "fp16")]
    calls += [("resume", "fp32"), ("resume", "fp16")]
    calls += [("parity", name, precision) for name in CHECKED_MODELS for precision in PRECISIONS]
    timed = [("step_time", name, "fp32") for name in BUILT_IN]
    timed += [("step_time", "resnet18", "fp16"), ("step_time", "transformer", "bf16")]
    alone = [*planned([("large_step_time", name) for name in estimate.STEPS], "native", 480, {})]
    for target in TARGETS:
        together += planned(calls, target)
        alone += planned(timed, target, 120, {})
    return together, alone


def check(together, alone, budget):
    deadline, reserved = time.monotonic() + budget, budget * _TIMING_SHARE if alone else 0
    outcomes = run_checks(together, deadline - reserved, at_once=min(max((os.cpu_count() or 2) // 2, 1), 8))
    outcomes += run_checks(alone, deadline)
    print(f"\n{table(outcomes)}")
    return int(any(outcome.status == FAILED for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
