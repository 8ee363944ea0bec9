import os
import signal
import subprocess
import sys

import pytest

from tests.launching import PATIENCE, ROOT
from tests.training.small import assert_same_weights, make_trainer, rows

WITH_WORKERS = """
import os, signal, sys, time
import torch
from tests.training.small import make_trainer, rows

class Rows(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        if index == 30:
            time.sleep(1)  # until the trainer waits for this batch
            os.killpg(0, signal.SIGTERM)
            time.sleep(60)
        return super().__getitem__(index)

torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1
loader = torch.utils.data.DataLoader(Rows(*map(torch.tensor, rows())), 10, num_workers=1)
make_trainer().fit(loader, 1, out=sys.argv[1])
"""


def batches():
    x, y = rows()
    return [(x[start : start + 10], y[start : start + 10]) for start in range(0, 50, 10)]


def assert_resumes_as_if_unbroken(folder, **options):
    resumed, unbroken = make_trainer(**options), make_trainer(**options)
    resumed.fit(batches(), 1, out=folder, resume=True, verbose=False)
    unbroken.fit(batches(), 1, verbose=False)
    assert_same_weights(resumed, unbroken)


def test_a_signal_that_also_ends_the_loaders_workers_saves_the_run(tmp_path):
    command = [sys.executable, "-c", WITH_WORKERS, tmp_path]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE, start_new_session=True
    )
    assert (done.returncode, "Interrupted after step" in done.stdout) == (143, True), done.stderr
    assert "Traceback" not in done.stderr
    assert_resumes_as_if_unbroken(tmp_path)


class Failing(list):
    signal = None

    def __iter__(self):
        yield from self[:3]
        if self.signal:
            os.kill(os.getpid(), self.signal)
        raise ConnectionResetError


def test_a_loader_that_a_signal_ends_within_an_update_loses_no_batch(tmp_path, capsys):
    loader = Failing(batches())
    loader.signal = signal.SIGINT
    with pytest.raises(KeyboardInterrupt):
        make_trainer(accumulate=2).fit(loader, 1, out=tmp_path)
    assert "Interrupted after step 1" in capsys.readouterr().out
    assert_resumes_as_if_unbroken(tmp_path, accumulate=2)


def test_without_a_signal_the_loaders_error_is_the_users(tmp_path):
    with pytest.raises(ConnectionResetError):
        make_trainer().fit(Failing(batches()), 1, out=tmp_path, verbose=False)
