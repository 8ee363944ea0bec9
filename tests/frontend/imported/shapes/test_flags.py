"""A merged decoder: an input of one boolean picks between branches of different shapes."""

import numpy as np
import onnx
import pytest
import torch

import onward
from onward import nn, optim
from tests.frontend.imported.files_and_runs import close, exported, model_from, normal, run

WEIGHTS = {"table": normal(7, 4), "key": normal(4, 4), "head": normal(4, 7), "carry": normal(4, 4, seed=1)}
IDS, LABELS = np.arange(6).reshape(2, 3), np.arange(6).reshape(2, 3)[::-1].copy()
PASTS = {False: np.zeros((2, 0, 4), np.float32), True: normal(2, 5, 4)}


def merged(flag="bool[1] use_cache_branch", condition="Identity(use_cache_branch)"):
    attend = """k{0} = Transpose<perm = [0, 2, 1]>({1}) s{0} = MatMul(h{0}, k{0}) p{0} = Softmax(s{0})
        a{0} = MatMul(p{0}, {1}) y{0} = MatMul(a{0}, head)"""
    return model_from(
        f"""g (int64[N, T] ids, float[N, P, 4] past, {flag})
        => (float[N, T, 7] logits, float[N, L, 4] present) {{
            picked = {condition}
            logits, present = If(picked) <
                then_branch = cached () => (y1, all) {{
                    h1 = Gather(table, ids) new = MatMul(h1, key) old = MatMul(past, carry)
                    all = Concat<axis = 1>(old, new) {attend.format(1, "all")}
                }},
                else_branch = first () => (y2, own) {{
                    h2 = Gather(table, ids) own = MatMul(h2, key) {attend.format(2, "own")}
                }}>
        }}""",
        WEIGHTS,
    )


def loss(output, target):
    return nn.CrossEntropyLoss()(output["logits"], target)


def in_pytorch(flags):
    w = {name: torch.tensor(array, requires_grad=True) for name, array in WEIGHTS.items()}
    optimizer = torch.optim.SGD(w.values(), 0.1, momentum=0.9, weight_decay=0.1)
    for flag in flags:
        h = w["table"][IDS]
        keys = torch.cat([torch.tensor(PASTS[flag]) @ w["carry"], h @ w["key"]], 1) if flag else h @ w["key"]
        logits = (h @ keys.mT).softmax(-1) @ keys @ w["head"]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.mT, torch.tensor(LABELS)).backward()
        optimizer.step()
    return {name: weight.detach().numpy() for name, weight in w.items()}


def trainer_of(model, **options):
    return onward.Trainer(model, loss, optim.SGD(0.1, momentum=0.9, weight_decay=0.1), **options)


@pytest.mark.parametrize("graph", [True, False])
def test_the_branch_that_the_flag_picks_trains_and_the_export_keeps_both(graph, tmp_path):
    model, flags = onward.load(merged()), [False, False, True, True, False]
    trainer = trainer_of(model, graph=graph)
    for flag in flags:
        trainer.step((IDS, PASTS[flag], np.array([flag])), LABELS)
    for name, expected in in_pytorch(flags).items():
        close(model.state_dict()[name], expected, 1e-4)
    for flag, past in PASTS.items():
        inputs = IDS, past, np.array([flag])
        for found, expected in zip(model(*inputs), run(exported(model, tmp_path), *inputs), strict=True):
            close(found, expected)


def test_the_flag_alone_may_change_between_steps():
    model = onward.load(merged())
    trainer = trainer_of(model)
    for flag in (False, False, True, False):
        before = model.state_dict()["carry"]
        trainer.step((IDS, PASTS[True], np.array([flag])), LABELS)
        assert np.array_equal(model.state_dict()["carry"], before) != flag


@pytest.mark.parametrize("given", [True, [True], [True, True], np.ones((2, 1))])
def test_a_flag_may_be_bare_or_stand_in_each_row(given):
    expected = run(merged(), IDS, PASTS[True], np.array([True]))[0]
    close(onward.load(merged())(IDS, PASTS[True], given)[0], expected)


def test_rows_that_want_different_branches_are_refused():
    with pytest.raises(
        onward.errors.DataError, match="'use_cache_branch' picks one branch for a whole batch"
    ):
        onward.load(merged())(IDS, PASTS[True], [True, False])


def test_adapters_train_inside_the_branch_and_merge_into_both(tmp_path):
    model = onward.load(merged()).add_lora(2)
    trainer, first = trainer_of(model), (IDS, PASTS[False], np.array([False]))
    losses = [trainer.step(first, LABELS) for _ in range(5)]
    assert losses[-1] < losses[0]
    cached = IDS, PASTS[True], np.array([True])
    close(model(*cached)[0], run(exported(model, tmp_path), *cached)[0], 1e-4)


class Switched(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(4, 2)

    def forward(self, x, flag):
        return onward.where(flag, self.layer(x), -self.layer(x))


def test_files_for_others_keep_a_flag_as_an_input(tmp_path):
    model, x = Switched(), normal(3, 4)
    expected = model(x, np.array(True))
    close(run(exported(model, tmp_path), x, np.array(False))[0], -expected)
    onward.Trainer(model, "mse", optim.SGD()).export_step(tmp_path, (x, np.array(True)), normal(3, 2))
    assert any("flag" in node.input for node in onnx.load(tmp_path / "step.onnx").graph.node)
