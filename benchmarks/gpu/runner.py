"""Runs checks in processes of their own, so that a crash or a hang costs one row of the table."""

import json
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

PASSED, SKIPPED, FAILED = "ok", "skipped", "FAILED"
RESULT = "result: "  # starts the line on which a check gives its status and findings, as JSON
_LOG_LINES, _COLUMNS = 12, 170


class Check(NamedTuple):
    name: str
    command: list[str]
    seconds: float  # its time limit
    environment: dict[str, str]


class Outcome(NamedTuple):
    name: str
    status: str
    found: str
    seconds: float = 0


def run_checks(checks, deadline, at_once=1):
    """`deadline` is on the clock of `time.monotonic`."""
    pool = ThreadPoolExecutor(at_once)
    try:
        return list(pool.map(lambda check: _run(check, deadline), checks))
    finally:
        pool.shutdown(cancel_futures=True)


def _run(check, deadline):
    start = time.monotonic()
    limit = min(check.seconds, deadline - start)
    if limit <= 0:
        return Outcome(check.name, FAILED, "not run, since the time was up")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"} | check.environment
        process = subprocess.Popen(
            check.command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            cwd=Path(__file__).parents[2],
        )
        try:
            trouble = f"ended with code {code}" if (code := process.wait(limit)) else None
        except subprocess.TimeoutExpired:
            process.kill()  # and no wait, since a process that hangs in the driver may never end
            trouble = f"stopped after {limit:.0f} s"
        log.seek(0)
        lines = log.read().splitlines()
    results = [json.loads(line.removeprefix(RESULT)) for line in lines if line.startswith(RESULT)]
    status, found = results[-1] if results else (FAILED, "no result")
    if trouble:
        status, found = FAILED, f"{trouble}: {found}"
    details = [line for line in lines if line and not line.startswith(RESULT)] if status == FAILED else []
    print("\n    ".join([f"{check.name}: {status}", *details[-_LOG_LINES:]]), flush=True)
    return Outcome(check.name, status, " ".join(found.split()), time.monotonic() - start)


def table(outcomes):
    width = max(len(outcome.name) for outcome in outcomes)
    rows = [f"{'check':{width}}  {'result':7}  {'s':>3}  found"]
    rows += [
        f"{name:{width}}  {status:7}  {seconds:3.0f}  {found}" for name, status, found, seconds in outcomes
    ]
    statuses = [outcome.status for outcome in outcomes]
    total = f"{statuses.count(PASSED)} ok, {statuses.count(SKIPPED)} skipped, {statuses.count(FAILED)} failed"
    return "\n".join([*(row[:_COLUMNS] for row in rows), total])
