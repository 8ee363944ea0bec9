import _thread
import signal
import threading
from contextlib import ExitStack, contextmanager

import numpy as np
import onnx
import pytest

import onward
from onward import optim
from onward.training import signals

# It halves each row until none is above 2, which infinity always is.
HALVING = """
<ir_version: 10, opset_import: ["": 21]>
halving (float[N, 2] x) => (float[N, 2] y) <float[2] w = {0.3, 0.7}, bool go = {1}> {
    start = Exp(x)
    last = Loop("", go, start) <body = trip (int64 i, bool c, float[N, 2] h) => (bool on, float[N, 2] half) {
        two = Constant<value_float = 2.0>()
        half = Div(h, two)
        most = ReduceMax<keepdims = 0>(half)
        on = Greater(most, two)
    }>
    y = Mul(last, w)
}"""
ENDS, ENDLESS = np.zeros((2, 2), np.float32), np.full((2, 2), 1000, np.float32)


@contextmanager
def signalled(number, times):
    """Like a real signal, this is handled only when the main thread runs Python."""
    done = threading.Event()

    def send():
        for _ in range(times):
            if not done.wait(0.3):
                _thread.interrupt_main(number)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        done.set()
        sender.join()


def halving():
    return onward.load(onnx.parser.parse_model(HALVING))


def test_ctrl_c_ends_a_call_and_the_model_still_works():
    model = halving()
    expected = model(ENDS)
    with pytest.raises(KeyboardInterrupt), signalled(signal.SIGINT, 1):
        model(ENDLESS)
    np.testing.assert_array_equal(model(ENDS), expected)


@pytest.mark.parametrize("graph", [True, False])
def test_a_second_signal_stops_a_run(tmp_path, monkeypatch, graph):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", 0)
    trainer = onward.Trainer(halving(), "mse", optim.SGD(0.1), graph=graph)

    with pytest.raises(SystemExit) as stopped, ExitStack() as stack:

        def batches():
            yield ENDS, ENDS
            stack.enter_context(signalled(signal.SIGTERM, 2))
            yield ENDLESS, ENDS

        trainer.fit(batches(), epochs=1, out=tmp_path, verbose=False)
    assert (stopped.value.code, trainer._stepper.updates) == (143, 1)
