"""Shows that memory stays flat: the resident size during 10,000 steps of `cnn`."""

import itertools

import onward
from benchmarks.side import memory_megabytes
from benchmarks.workloads import SGD, WORKLOADS

REPORTED_STEPS = (100, 1_000, 5_000, 10_000)


def main():
    workload = WORKLOADS["cnn"]
    trainer = onward.Trainer(workload.onward_model(), "cross_entropy", onward.optim.SGD(**SGD), device="cpu")
    resident = []
    for step, batch in zip(range(1, REPORTED_STEPS[-1] + 1), itertools.cycle(workload.batches())):
        trainer.step(*batch)
        if step in REPORTED_STEPS:
            resident.append(memory_megabytes("VmRSS"))
            print(
                f"step {step:6}: {resident[-1]:.1f} MB, {resident[-1] / resident[0]:.3f} of the first",
                flush=True,
            )


if __name__ == "__main__":
    main()
