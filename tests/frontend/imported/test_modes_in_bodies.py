"""BatchNorm and Dropout inside If, Loop and Scan."""

import numpy as np
import pytest
import torch

import onward
from onward.frontend.tensor import Tensor
from onward.frontend.trace import TRAINING, Trace
from onward.ir import type_of
from tests.frontend.imported.files_and_runs import (
    close,
    exported,
    model_from,
    moved,
    normal,
    roles,
    run,
    train,
)

TRIPS = 3
X, TARGET = 2 + normal(8, 4), normal(8, 4, seed=1)
WEIGHTS = {
    "w": normal(4, 4) / 2,
    "p": 1 + normal(4) / 9,
    "q": normal(4, seed=2),
    "r": np.zeros(4, np.float32),
    "s": np.ones(4, np.float32),
}
LAYER = "m = MatMul(h, w) [norm] n = BatchNormalization<momentum = 0.75>(m, p, q, r, s) next = Tanh(n)"
HEAD = "int64 i, bool go, float[N, W] h"
THRICE = "three = Constant<value = int64 {3}>() yes = Constant<value = bool {1}>()"
# Each applies LAYER, from `h` to `next`, three times to x.
REPEATS = {
    "counted loop": f"""{THRICE}
        y = Loop(three, yes, x) <body = b ({HEAD}) => (bool on, float[N, W] next) {{
            on = Identity(go) LAYER }}>""",
    "loop on data": f"""{THRICE} top = ReduceMax<keepdims = 0>(x) nan = IsNaN(top) real = Not(nan)
        y = Loop(three, real, x) <body = b ({HEAD}) => (bool on, float[N, W] next) {{
            on = Identity(go) LAYER }}>""",
    "loop that grows": f"""{THRICE} seed = Constant<value = float[1] {{0}}>()
        y, long = Loop(three, yes, x, seed) <body = b ({HEAD}, float[K] short)
            => (bool on, float[N, W] next, float[L] longer) {{
                on = Identity(go) longer = Concat<axis = 0>(short, short) LAYER }}>""",
    "scan": """ticks = Constant<value = int64[3] {0, 1, 2}>()
        y = Scan(x, ticks) <num_scan_inputs = 1,
            body = b (float[N, W] h, int64 tick) => (float[N, W] next) { LAYER }>""",
    "if in a loop": f"""five = Constant<value = int64 {{5}}>() {THRICE}
        y = Loop(five, yes, x) <body = b ({HEAD}) => (bool on, float[N, W] out) {{
            on = Identity(go) early = Less(i, three)
            out = If(early) <then_branch = t () => (float[N, W] next) {{ LAYER }},
                else_branch = e () => (float[N, W] same) {{ same = Identity(h) }}> }}>""",
    "loop in a loop": f"""one = Constant<value = int64 {{1}}>() {THRICE}
        y = Loop(three, yes, x) <body = a (int64 j, bool more, float[N, W] outer)
            => (bool again, float[N, W] out) {{
                again = Identity(more)
                out = Loop(one, yes, outer) <body = b ({HEAD}) => (bool on, float[N, W] next) {{
                    on = Identity(go) LAYER }}> }}>""",
}
CARRIED = f"""{THRICE}
    y, w1, p1, q1, r1, s1 = Loop(three, yes, x, w, p, q, r, s) <body = b (
        {HEAD}, float[4, 4] W, float[4] P, float[4] Q, float[4] R, float[4] S
    ) => (bool on, float[N, 4] next, float[4, 4] W1, float[4] P1, float[4] Q1, float[4] R1, float[4] S) {{
        on = Identity(go) W1 = Identity(W) P1 = Identity(P) Q1 = Identity(Q) R1 = Identity(R)
        {LAYER.replace("h, w", "h, W").replace("p, q, r, s", "P, Q, R, S")}
    }}>"""


def repeated(nodes, layer=LAYER, weights=WEIGHTS):
    return model_from(f"g (float[N, W] x) => (float[N, W] y) {{ {nodes.replace('LAYER', layer)} }}", weights)


def trained_by_pytorch(steps, trips=TRIPS):
    state = {name: torch.tensor(array, requires_grad=name in "wpq") for name, array in WEIGHTS.items()}
    w, p, q, r, s = state.values()
    optimizer = torch.optim.SGD([w, p, q], lr=0.1)
    for _ in range(steps):
        h = torch.tensor(X)
        for _ in range(trips):
            h = torch.nn.functional.batch_norm(h @ w, r, s, p, q, training=True, momentum=0.25).tanh()
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(h, torch.tensor(TARGET)).backward()
        optimizer.step()
    return {name: tensor.detach().numpy() for name, tensor in state.items()}


def assert_state(model, expected):
    for name, array in expected.items():
        close(model.state_dict()[name], array, 1e-4)


@pytest.mark.parametrize("nodes", [*REPEATS.values(), CARRIED], ids=[*REPEATS, "carried weights"])
def test_batch_norm_follows_pytorch_and_reaches_the_export(tmp_path, nodes):
    original = repeated(nodes)
    model = onward.load(original)
    assert [roles(model)[name] for name in "wpqrs"] == [*["parameter"] * 3, *["statistic"] * 2]
    close(model(X), run(original, X)[0])
    train(model, X, TARGET, "mse", steps=2)
    assert_state(model, trained_by_pytorch(2))
    back = exported(model, tmp_path)
    assert [node.input for node in back.graph.node] == [node.input for node in original.graph.node]
    close(run(back, X)[0], model(X))


@pytest.mark.parametrize("options", [{"graph": False}, {"target": "auto"}], ids=str)
def test_batch_norm_in_other_modes(options):
    model = onward.load(repeated(REPEATS["if in a loop"]))
    onward.Trainer(model, "mse", onward.optim.SGD(lr=0.1), **options).step(X, TARGET)
    assert_state(model, trained_by_pytorch(1))


def test_a_frozen_norm_in_a_loop_runs_as_in_inference():
    original = repeated(REPEATS["counted loop"])
    model = onward.load(original).freeze("norm")
    close(train(model, X, TARGET, "mse", lr=0), [((run(original, X)[0] - TARGET) ** 2).mean()])
    assert moved(model, X, TARGET, "mse") == {"w"}


def test_a_norm_in_a_body_cannot_be_synchronised():
    model, trace = onward.load(repeated(REPEATS["scan"])), Trace(TRAINING)
    trace.sync_batchnorm = True
    with trace.active(), pytest.raises(onward.OnwardError, match=r"'norm'.*cannot be synchronised"):
        model(Tensor(trace.feed("x", type_of(X))))


def test_only_the_branch_that_is_taken_moves_its_statistics():
    text = f"""g (float[N, 4] h, bool taken) => (float[N, 4] y) {{
        y = If(taken) <then_branch = t () => (float[N, 4] next) {{ {LAYER} }},
            else_branch = e () => (float[N, 4] other) {{ other = Mul(h, q) }}> }}"""
    model = onward.load(model_from(text, WEIGHTS))
    assert moved(model, (X, np.array(False)), TARGET, "mse") == {"q"}
    model.load_state_dict(WEIGHTS)
    train(model, (X, np.array(True)), TARGET, "mse")
    assert_state(model, trained_by_pytorch(1, trips=1))


def test_a_scan_of_opset_8_moves_the_statistics_on_real_trips_only():
    text = """g (int64[2] lengths, float[2, 3, 8, 4] x) => (float[2, 3, 8, 4] y) {
        y = Scan(lengths, x) <num_scan_inputs = 1, body = b (float[8, 4] h) => (float[8, 4] n) {
            n = BatchNormalization<momentum = 0.75>(h, p, q, r, s) }> }"""
    model, x = onward.load(model_from(text, WEIGHTS, opset=8)), normal(2, 3, 8, 4)
    train(model, (np.array([1, 2]), x), x, "mse")
    expected = WEIGHTS["r"]
    for rows in (x[0, 0], x[1, 0], x[1, 1]):
        expected = 0.75 * expected + 0.25 * rows.mean(0)
    close(model.state_dict()["r"], expected)


@pytest.mark.parametrize("kind", REPEATS)
def test_dropout_draws_a_mask_for_each_trip_and_its_gradient_uses_it(kind):
    width = 4000
    ones = np.ones((1, width), np.float32)
    layer = "m = Mul(h, scale) [drop] next = Dropout(m)"
    model = onward.load(repeated(REPEATS[kind], layer, {"scale": ones[0]}))
    trainer = onward.Trainer(model, "mse", onward.optim.SGD(lr=1))
    survivors = []
    for _ in range(2):
        loss = float(trainer.step(ones, 0 * ones))
        change = 1 - model.state_dict()["scale"]
        model.load_state_dict({"scale": ones[0]})
        # One element in eight outlives three masks, and is then 8 * scale ** 3.
        kept = change != 0
        assert 0.105 < kept.mean() < 0.145
        close(loss, 64 * kept.mean())
        close(change[kept], 2 * 8 * 24 / width)
        survivors.append(kept)
    assert (survivors[0] & survivors[1]).mean() < 0.03
    close(model(ones), ones)
    assert train(model.freeze("drop"), ones, ones, "mse") == [0]


def test_a_loop_that_carried_weights_takes_a_new_head(tmp_path):
    original = model_from(f"g (float[N, 4] x) => (float[N, 4] y) {{ {CARRIED} }}", WEIGHTS)
    model = onward.load(original).new_head(3, replace=False)
    assert moved(model, X, np.arange(8) % 3) > set("wpqrs")
    close(run(exported(model, tmp_path), X)[0], model(X))


def test_a_zero_bias_that_a_loop_carries_is_a_parameter():
    nodes = f"""{THRICE}
        y, w1, b1 = Loop(three, yes, x, w, b) <body = body ({HEAD}, float[4, 4] W, float[4] B)
            => (bool on, float[N, 4] next, float[4, 4] W1, float[4] B1) {{
                on = Identity(go) W1 = Identity(W) B1 = Identity(B) m = MatMul(h, W) next = Add(m, B) }}>"""
    model = onward.load(repeated(nodes, weights={"w": WEIGHTS["w"], "b": WEIGHTS["r"]}))
    assert moved(model, X, TARGET, "mse") == {"w", "b"}
