"""Times a step on a GPU beside PyTorch eager's. Both get their batches from host memory."""

import argparse
import itertools
import statistics
import time

import torch

import onward
from benchmarks.workloads import WORKLOADS

STEPS, ROUNDS = 30, 7


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=[name for name, each in WORKLOADS.items() if each.is_built_in]
    )
    parser.add_argument("--precision", choices=("fp32", "fp16", "bf16"), default="fp32")
    parser.add_argument("--device", default="cuda", help="cpu only tries this script out")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("this PyTorch has no CUDA. Install a build of the same version that has.")
    # As ONNX Runtime does by default.
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    print(f"{'workload':14}{'PyTorch, ms':>12}{'Onward, ms':>12}{'ratio':>7}")
    for name in options.workloads:
        workload = WORKLOADS[name]
        steps = [make(workload, options.device, options.precision) for make in (torch_step, onward_step)]
        batches = list(workload.batches())
        rounds = [[seconds_per_step(step, batches) for step in steps] for _ in range(ROUNDS + 1)][1:]
        theirs, ours = (statistics.median(side) for side in zip(*rounds, strict=True))
        print(f"{name:14}{theirs * 1e3:12.3f}{ours * 1e3:12.3f}{theirs / ours:7.2f}", flush=True)


def seconds_per_step(step, batches):
    start = time.perf_counter()
    losses = [step(*batch) for batch in itertools.islice(itertools.cycle(batches), STEPS)]
    float(losses[-1])  # waits for the device
    return (time.perf_counter() - start) / STEPS


def onward_step(workload, device, precision):
    optimizer = (onward.optim.Adam if workload.uses_adam else onward.optim.SGD)(**workload.optimizer_settings)
    model = workload.onward_model()
    return onward.Trainer(model, "cross_entropy", optimizer, device=device, precision=precision).step


def torch_step(workload, device, precision):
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
    main()
