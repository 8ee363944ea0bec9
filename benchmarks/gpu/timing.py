"""A training step of Onward and of PyTorch on one device, and how they are timed."""

import itertools
import statistics
import time

import onward
from benchmarks.gpu import estimate
from benchmarks.workloads import SGD, WORKLOADS


def median_seconds(steps, batches, rounds, count):
    """For each of `steps`. They take turns, and the first round warms up."""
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
    model = workload.torch_model().to(device)
    rule, settings = torch.optim.Adam if workload.uses_adam else torch.optim.SGD, workload.optimizer_settings
    return _torch_step(model, rule(model.parameters(), fused=True, **settings), device, precision)


def large_steps(name, device):
    """One of the steps that estimate.py counts, in bf16: Onward's, PyTorch eager's and torch.compile's."""
    model, optimizer, *batch = estimate.STEPS[name]()
    yield onward.Trainer(model, "cross_entropy", optimizer, device=device, precision="bf16").step, batch
    torch = torch_for(device)
    for prepare in (lambda twin: twin, torch.compile):
        twin, optimizer = _large_twin(torch, name, device)
        yield _torch_step(prepare(twin), optimizer, device, "bf16"), batch


def _large_twin(torch, name, device):
    from benchmarks.gpu.torch_bert import TorchBert

    if name == "bert":
        twin = TorchBert().to(device)
        return twin, torch.optim.AdamW(twin.parameters(), 2e-5, fused=True)
    twin = WORKLOADS[name].torch_model().to(device, memory_format=torch.channels_last)
    return twin, torch.optim.SGD(twin.parameters(), fused=True, **SGD)


def _torch_step(model, optimizer, device, precision):
    torch = torch_for(device)
    kind = torch.device(device).type
    scaler = torch.amp.GradScaler(kind, enabled=precision == "fp16")
    narrow = torch.float16 if precision == "fp16" else torch.bfloat16

    def step(inputs, target):
        arrays = (*inputs, target) if isinstance(inputs, tuple) else (inputs, target)
        *x, y = (torch.from_numpy(array).to(device, non_blocking=True) for array in arrays)
        optimizer.zero_grad()
        with torch.autocast(kind, narrow, enabled=precision != "fp32"):
            loss = torch.nn.functional.cross_entropy(model(*x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step
