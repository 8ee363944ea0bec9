import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, TensorDataset, random_split

import onward
from onward import nn, optim
from onward.data import Samples
from onward.errors import DataError, OnwardError, OnwardWarning
from tests.training.small import assert_same_weights, make_trainer, rows, without_times


@pytest.mark.parametrize("options", [{}, {"graph": False}, {"accumulate": 2}])
def test_an_empty_batch_is_called_so_and_changes_nothing(options):
    trainer, (x, y) = make_trainer(**options), rows()
    with pytest.raises(DataError, match=r"batch is empty: its arrays are \[0, 6\] and \[0\]"):
        trainer.step(x[:0], y[:0])
    assert trainer.step(x, y) == make_trainer(**options).step(x, y)


def test_no_rows_have_no_score():
    x, y = rows()
    with pytest.raises(DataError, match="is empty"):
        make_trainer().evaluate([(x[:0], y[:0])])


@pytest.mark.parametrize("dtype", [">f4", ">f8"])
def test_byte_order_does_not_matter(dtype):
    ours, theirs, (x, y) = make_trainer(), make_trainer(), rows()
    swapped = x.astype(dtype), y.astype(">i8")
    assert ours.step(*swapped) == theirs.step(x, y)
    assert ours.evaluate(Samples(*swapped)) == theirs.evaluate((x, y))
    np.testing.assert_array_equal(ours.model(swapped[0]), theirs.model(x))


@pytest.mark.parametrize("dtype", [">f4", ">f8"])
def test_an_imported_model_takes_any_byte_order(dtype, tmp_path):
    x, _ = rows()
    onward.export(make_trainer().model, tmp_path / "model.onnx", example=x)
    model = onward.load(tmp_path / "model.onnx")
    np.testing.assert_array_equal(model(x.astype(dtype)), model(x))


def test_a_tensor_dataset_is_rows_also_in_parts():
    x, y = rows()
    whole = TensorDataset(torch.tensor(x), torch.tensor(y))
    first, second = random_split(whole, [30, 20])
    order = [*first.indices, *second.indices]
    ours, theirs = make_trainer(), make_trainer()
    history = ours.fit(first + second, 2, 8, val=whole, verbose=False)
    expected = theirs.fit((x[order], y[order]), 2, 8, val=(x, y), verbose=False)
    assert without_times(history) == without_times(expected)
    assert_same_weights(ours, theirs)


def test_another_pytorch_dataset_is_batches_and_says_so():
    class Batches(Dataset):
        def __getitem__(self, index):
            return [rows()][index]

    trainer = make_trainer()
    with pytest.warns(OnwardWarning, match="pass `DataLoader"):
        assert trainer.evaluate(Batches()) == trainer.evaluate(rows())


@pytest.mark.parametrize(
    "loss",
    [torch.nn.CrossEntropyLoss(), torch.nn.functional.cross_entropy, lambda output, _: torch.square(output)],
)
def test_a_pytorch_loss_is_named(loss):
    with pytest.raises(OnwardError, match=r"PyTorch's `(cross_entropy|square)` .* `onward.nn`"):
        make_trainer(loss=loss).step(*rows())


def test_a_pytorch_tensor_is_still_a_constant():
    ours = make_trainer(loss=lambda output, _: torch.tensor([1.0, 2, 3]) * output)
    theirs = make_trainer(loss=lambda output, _: np.float32([1, 2, 3]) * output)
    assert ours.step(*rows()) == theirs.step(*rows())


def test_a_pytorch_model_is_named():
    with pytest.raises(OnwardError, match="is a PyTorch Linear"):
        onward.Trainer(torch.nn.Linear(1, 1), "mse", optim.SGD(0.1))


class Pairwise(nn.Module):
    def __init__(self):
        self.weight = nn.Parameter(np.ones(1))

    def forward(self, x):
        return ((x * self.weight) @ x.transpose(0, 1)).softmax(1).amax(1)


@pytest.mark.parametrize("graph", [True, False])
def test_a_batch_that_no_machine_holds_is_one_message_and_a_smaller_one_trains(graph):
    trainer = onward.Trainer(Pairwise(), "mse", optim.SGD(0.1), graph=graph)
    x = np.zeros((1 << 23, 1), np.float32)  # its pairs exceed the address space
    for call in (trainer.model, lambda x: trainer.step(x, x)):
        with pytest.raises(DataError, match=r"^Out of memory: there is no room for .*iB more. Use a smaller"):
            call(x)
    assert trainer.step(x[:2], x[:2]) == 0.25
