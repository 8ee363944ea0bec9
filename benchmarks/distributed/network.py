"""Two ranks over a rate-limited TCP link: what overlap and compression save, and a model for more ranks.

It makes two network namespaces that are joined to each other and to nothing else, so it needs Linux and root.
"""

import argparse
import os
import subprocess
import sys
from contextlib import contextmanager

from benchmarks.distributed.rank import measure, on_this_host

RUNS = {
    "fp32, no overlap": {"overlap": False},
    **{option: {"option": option} for option in ("fp32", "fp16", "partialUpdate", "sparseTopK")},
}
MODELLED_RANKS = (8, 32, 128)
LINK = "onward"
# MPICH would find that both ranks share a host, and use its memory.
OVER_TCP = ["MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ofi", "FI_PROVIDER=tcp", f"FI_TCP_IFACE={LINK}"]
# The launcher gives each rank an open socket, so a rank can enter its namespace after it has started.
ENTER = 'exec ip netns exec "$0$PMI_RANK" "$@"'


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distributed.network", description=__doc__)
    parser.add_argument("--workload", default="resnet18")
    parser.add_argument("--megabits", type=int, default=1000, help="per second, in each direction")
    parser.add_argument("--target", choices=("auto", "native", "portable"), default="auto")
    parser.add_argument("--seconds", type=float, default=4, help="for each run")
    options = parser.parse_args()
    job = {"workload": options.workload, "seconds": options.seconds, "target": options.target}
    alone = measure(on_this_host(1), **job)["seconds"]
    with linked_namespaces(options.megabits) as prefix:
        launcher = [*on_this_host(2), "sh", "-c", ENTER, prefix, "env", *OVER_TCP]
        found = {name: measure(launcher, **job, **settings) for name, settings in RUNS.items()}
        crossed = subprocess.check_output(
            _inside(f"{prefix}0", f"cat /sys/class/net/{LINK}/statistics/tx_bytes")
        )
    if int(crossed) < found["fp32"]["bytes"]:
        sys.exit("The gradients did not cross the link. This benchmark needs MPICH with libfabric.")
    report(options, alone, found)


@contextmanager
def linked_namespaces(megabits):
    prefix, made = f"onward-{os.getpid()}-", []
    try:
        for rank in range(2):
            subprocess.run(["ip", "netns", "add", f"{prefix}{rank}"], check=True)
            made.append(f"{prefix}{rank}")
        subprocess.run(
            f"ip link add {LINK} netns {made[0]} type veth peer {LINK} netns {made[1]}".split(), check=True
        )
        for rank, name in enumerate(made):
            for command in (
                f"ip address add 192.0.2.{rank + 1}/24 dev {LINK}",
                f"ip link set {LINK} up",
                "ip link set lo up",
                f"tc qdisc add dev {LINK} root tbf rate {megabits}mbit burst 256kb latency 50ms",
            ):
                subprocess.run(_inside(name, command), check=True)
        yield prefix
    finally:
        for name in made:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def _inside(namespace, command):
    return ["ip", "netns", "exec", namespace, *command.split()]


def modelled_step(name, measured, ranks, bytes_per_second, hidden):
    """The step of two ranks, plus the time on the wire that more ranks add and overlap does not hide.

    A dense sum moves 2 (N - 1) / N of its bytes over each link, and a sparse one N - 1 times its bytes.
    """
    hidden = 0 if name in ("fp32, no overlap", "partialUpdate") else hidden

    def exposed(n):
        traffic = n - 1 if name.startswith("sparse") else 2 * (n - 1) / n
        return max(traffic * measured["bytes"] / bytes_per_second - hidden, 0)

    return measured["seconds"] + exposed(ranks) - exposed(2)


def report(options, alone, found):
    serial = found["fp32, no overlap"]
    # Both come from the measurement: the rate with all its overheads, and the time that overlap has hidden.
    rate = serial["bytes"] / max(serial["seconds"] - alone, 8e-6 * serial["bytes"] / options.megabits)
    hidden = max(serial["seconds"] - found["fp32"]["seconds"], 0)
    print(
        f"{options.workload} at {options.megabits} Mbit/s. One rank alone takes {alone * 1e3:.1f} ms a step."
    )
    print(f"The model takes {rate / 1e6:.0f} MB/s, and {hidden * 1e3:.1f} ms that overlap hides.\n")
    columns = ["Run", "MB sent", "Step, ms", "2 ranks", *(f"{n} ranks (model)" for n in MODELLED_RANKS)]
    print(f"| {' | '.join(columns)} |\n|---|{'---:|' * (len(columns) - 1)}")
    for name, measured in found.items():
        steps = [modelled_step(name, measured, ranks, rate, hidden) for ranks in (2, *MODELLED_RANKS)]
        shares = " | ".join(f"{alone / step:.0%}" for step in steps)
        print(f"| {name} | {measured['bytes'] / 1e6:.2f} | {measured['seconds'] * 1e3:.1f} | {shares} |")


if __name__ == "__main__":
    main()
