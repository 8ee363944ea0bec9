"""A capture that fails, and the buffers of steps that are not replayed."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onward
from onward.ir import op
from onward.passes import cutting
from onward.runtime import Device
from tests.backends.cuda import kernel_faults
from tests.backends.cuda.stand_in import Fail, Session, stand_in_gpu
from tests.backends.cuda.stand_in.runtime import Error
from tests.backends.cuda.test_program import X, Y, make
from tests.backends.cuda.test_workarounds import run


def trained(device, **settings):
    trainer = make(device, **settings)
    losses = [float(trainer.step(X, Y)) for _ in range(4)]
    return [losses, *trainer.model.state_dict().values()]


def assert_trains_as_the_cpu(reason, **settings):
    with pytest.warns(onward.OnwardWarning, match=f"cannot be captured.*{reason}") as warned:
        found = trained("cuda", **settings)
    for actual, expected in zip(found, trained("cpu", **settings), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    return len(warned)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_after_a_failed_capture_each_update_happens_once(monkeypatch, accumulate):
    monkeypatch.setattr(kernel_faults, "refusal_under_capture", lambda graph: "refused")
    with stand_in_gpu() as gpu:
        assert assert_trains_as_the_cpu("refused", accumulate=accumulate) == accumulate
    assert not gpu.sessions[-1].replays


def test_a_step_from_another_thread_updates_once():
    def weights(device):
        trainer = make(device)
        for _ in range(2):
            trainer.step(X, Y)
            with ThreadPoolExecutor(1) as other:
                other.submit(trainer.step, X, Y).result()
        return trainer.model.state_dict()

    with stand_in_gpu():
        found = weights("cuda")
    for name, expected in weights("cpu").items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5)


def test_a_segment_that_fails_does_not_repeat_those_before_it(monkeypatch):
    refusals = iter([None, None, "refused"])
    monkeypatch.setattr(cutting, "MAX_NODES", 30)
    monkeypatch.setattr(kernel_faults, "refusal_under_capture", lambda graph: next(refusals, None))
    with stand_in_gpu() as gpu:
        assert assert_trains_as_the_cpu("refused") == 1
    assert sum(session.replays for session in gpu.sessions) > 3


def test_a_session_that_will_not_open_for_capture_opens_without(monkeypatch):
    def open_(self, *arguments, original=Session.__init__, **options):
        original(self, *arguments, **options)
        if self.replays:
            raise Fail("This session cannot use the graph capture feature")

    monkeypatch.setattr(Session, "__init__", open_)
    with stand_in_gpu():
        assert assert_trains_as_the_cpu("graph capture feature") == 1


def test_no_room_to_save_the_state_only_costs_the_capture():
    with stand_in_gpu() as gpu:
        allocate, weights = gpu.runtime.cudaMalloc, iter([True, True])  # a weight and its momentum

        def limited(size):
            fits = size != 64 * 64 * 4 or next(weights, False)
            return allocate(size) if fits else (Error.cudaErrorMemoryAllocation, None)

        gpu.runtime.cudaMalloc = limited
        assert assert_trains_as_the_cpu("out of memory") == 1


@pytest.mark.filterwarnings("error::onward.OnwardWarning")
def test_a_modulo_by_the_data_is_not_captured():
    with stand_in_gpu():
        (y,) = run(Device("cuda"), lambda a, b: [op.Mod(a, b)], np.array([7, 9]), np.array([4, 7]))
    assert y.tolist() == [3, 2]


def test_a_random_op_is_not_captured():
    with stand_in_gpu() as gpu:
        run(Device("cuda"), lambda x: [x + op.RandomUniformLike(x)], np.zeros(3, np.float32))
    assert [session.replays for session in gpu.sessions] == [False]


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    collects = []
    monkeypatch.setattr(kernel_faults, "refusal_under_capture", lambda _: collects.append(gc.isenabled()))
    with stand_in_gpu():
        make("cuda").step(X, Y)
    assert collects == [False] and gc.isenabled()


def test_a_crashed_kernel_is_an_error_with_a_way_out(monkeypatch):
    def crash(*_):
        gpu.runtime.cudaEventSynchronize = lambda event: (Error.cudaErrorIllegalAddress,)
        raise Fail("CUBLAS failure 13")

    monkeypatch.setattr(Session, "run_with_iobinding", crash)
    with stand_in_gpu() as gpu, pytest.raises(onward.OnwardError, match=r"has crashed.*--target portable"):
        monkeypatch.setattr("onward.backends.cuda.program._MAX_REPLAYED", 0)
        make("cuda").step(X, Y)


@pytest.mark.parametrize(("every", "most"), [(None, 63), (10**9, 200)])
def test_the_pinned_buffers_of_steps_that_are_not_replayed_are_freed(monkeypatch, every, most):
    with stand_in_gpu() as gpu:
        monkeypatch.setattr("onward.backends.cuda.program._MAX_REPLAYED", 0)
        if every:
            monkeypatch.setattr("onward.backends.cuda.runs._SYNCHRONISE_EVERY", every)
        trainer, held = make("cuda"), []
        for _ in range(200):
            trainer.step(X, Y)
            held.append(gpu.sessions[-1].pinned_buffers)
    assert max(held) == most
