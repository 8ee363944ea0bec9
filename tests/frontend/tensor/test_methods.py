"""Each row is an expression that must mean the same in Onward and in PyTorch. `m` is the library."""

from functools import partial

import numpy as np
import pytest
import torch

import onward
from tests.frontend.twin import (
    BATCH,
    Applied,
    Draw,
    assert_export_agrees,
    assert_gradients_agree,
    draw,
    ids,
    positive,
)

INPUTS = {
    "x": (4, 6),
    "y": (4, 6),
    "v": (6,),
    "w": (6, 2),
    "z": (2, 4, 6),
    "p": positive(4, 6),
    "i": ids(4, 4, 6),
    "j": ids(6, 4, 6, low=-6),
    "k": ids(4),
    "b": Draw((4, 6), 0, 2, "bool"),
    "u": Draw((4, 6), 0, 100, "uint8"),
    "s": Draw((4, 6), -50, 50, "int32"),
}

ROWS = """
x + y, x - v[:, None], x * y, x / p, -x, +x, abs(x), x @ w, x.bmm(w), x[0].mm(w[0]), x @ w[0, :, 0]
2 + x, 2 - x, 2 * x, 2 / p, 2**x, x**2
x**3, p**0.5, p**-1, p**x, x.pow(2), x.add(1).sub(y).mul(2).div(p).neg()
p % float('inf'), x % 0.7, x % -0.7, x % p, (x // 0.7).detach(), 3 % p.detach(), j // 4
j % 4, j // -4, j % -4, 7 // (i + 1), i**2
x < y, x <= 0, 0 > x, i >= 2, i == 1, i != 1, i.eq(j), i.ne(j), x.lt(0), x.ge(y), b == b, b > ~b, i < 1.5
b & (x > 0), b | (x > 0), b ^ (x > 0), ~b, True & b, i & 1, i | j, i ^ 3, ~i, b + b, b * b
i + x, i * 0.5, i / 2, b + 1, b * 2.5, b * x, s + 1
s + i, s + i.sum(), u + 1, u + s, u / 255, u * x, i + True
x.double() + y, x + y.double().sum()
i + x.double().sum(), (x.detach().half() + 1).dtype == x.half().dtype and x
x.long(), x.int(), i.bool(), i.float(), x.double()
i.to(x), x.type_as(i), x.clone(), x.contiguous(), x.detach() * x
x.exp(), p.log(), p.sqrt(), p.rsqrt(), p.reciprocal(), x.sin()
x.cos(), x.tanh(), x.sigmoid(), x.erf(), i.exp()
x.relu(), j.relu(), x.abs(), j.abs(), x.sign(), x.square(), x.floor(), x.ceil(), x.round(), i.floor()
p.log1p(), (x * 1e-9).log1p() * 1e9, x.expm1(), (x * 1e-9).expm1() * 1e9, x.log().isnan(), (1 / i).isinf()
x.clamp(-0.5, 0.5), x.clamp(min=0), x.clip(max=0), j.clamp(0)
j.clamp(0.5, 2), x.clamp(y, y + p), x.clamp(max=y)
x.maximum(y), x.minimum(y), x.max(y), x.min(y), x.maximum(i)
x.masked_fill(b, 2), x.masked_fill(b[:, :1], -1e4).softmax(-1)
i.masked_fill(b, -1), b.masked_fill(x > 0, True)
m.where(b, x, y), m.where(b, x, 0), m.where(b, 1, 0), m.where(b, i, 0.5), m.where(b, b, x > 0), x.where(b, y)
x.sum(), x.sum(1), x.sum((0, -1), keepdim=True), b.sum(1), u.sum(), x.mean(), x.mean(0), x.mean([1, 2], True)
p.prod(1), x.logsumexp(-1), x.logsumexp((1, 2), keepdim=True), x.cumsum(1), b.cumsum(-1), x.cumsum(0)
x.var(), x.var(1), x.var((0, 2), unbiased=False)
x.std(-1, keepdim=True), x.std(1, correction=2), (x * 0).std(1)
x.norm(), x.norm(1, 1), x.norm(dim=-1, keepdim=True)
x.norm(3, 2), x.norm(float("inf"), 1), (x * 0).norm(dim=1)
b.any(), b.any(1), b.all(1, keepdim=True), i.all(-1), x.any(0)
x.max(), x.min(), x.max(1), x.min(dim=-1, keepdim=True), x.max(2).values
x.amax((1, 2)), x.amin(1), i.max(1), b.max()
(x - x.detach() + i).max(1), x.argmax(), x.argmax(1), x.argmin(-1, keepdim=True), b.int().argmax(1), u.amax(1)
x.softmax(1), x.softmax(dim=-1), x.log_softmax(1)
x.topk(2), x.topk(3, dim=1, largest=False), x.sort(), x.sort(1, descending=True), x.argsort(-1)
x.reshape(-1, 12), x.view(x.size(0), -1), x.view((len(x) * 4, 6))
x.flatten().view_as(y), x.reshape(x.numel())
x.flatten(), x.flatten(1), z.flatten(0, 1), z.flatten(1, -2), x.sum().flatten(), x.unflatten(2, (2, -1))
x.unsqueeze(1), x.unsqueeze(-1), x[:, :1].squeeze(1), x.squeeze(1), x[0, :1].squeeze()
z.permute(0, 2, 3, 1), z.permute((3, 0, -2, 1)), x.transpose(0, 2), x.transpose(1, 1)
x.mT, v.T, v.t(), z.movedim(1, -1)
v[:, None].expand(-1, 5, -1), v.expand(2, len(v), 6), v[0].expand_as(x), x.repeat(1, 2, 3), v.repeat(2, 2, 1)
x.repeat_interleave(2, 1), x.repeat_interleave(2, dim=0), v.repeat_interleave(3)
x.flip(1), x.flip((0, 2)), x.roll(1, 1), x.roll((-2, 7), (1, 2)), x.roll(1, 0)
x.roll(5), x.tril(), x.triu(1), b.triu()
x.split(4, -1), x.split([1, 3], dim=1), x.chunk(3, 2), x.chunk(4, dim=2)
x.unbind(1), list(x[0]), x.narrow(2, -4, 3)
x[0], x[-1], x[:, 1], x[:, -1, 2], x[..., 0]
x[:, None], x[None, ..., None], x[...], x[()], z[:, 1, ..., None, 2]
x[1:], x[:-1], x[:2], x[-2:], x[::2], x[:, 1:3], x[:, -9:9], x[..., 1::2], x[:, :, :-1:3], x[:, 3:1].sum(1)
x[:, [0, 0, -1]], x[:, k], x[0][i], x[:, :, j[0]]
x[:, k[0]], x[:, [[0, 1], [3, 3]], 1:], x[:, np.array([2, 1])]
x[m.arange(len(x)), k], z[:, :, [0, 1], [5, -1]], z[:, [0, 1], :, [5, 5]]
z[:, [[0], [1]], [0, 3, 3]], z[0, :, [1, 2]]
x[:, np.array([True, False, True, True])], z[:, np.eye(2, 4, dtype=bool)], x[:, []].sum(1)
x.gather(1, i), x.gather(2, i[:, :2]), x.index_select(1, k)
x.scatter_add(1, i, y), x.scatter(2, i[..., :1], 7.0)
x.scatter(2, y.argsort()[..., :3], y[..., :3]), x.detach().scatter(2, y.argsort()[..., :3], y.detach())
m.cat([x, y]), m.cat((x, i, y[:, :1]), dim=1), m.stack([x, y]), m.stack([x, y, p], -1)
m.einsum("bij,bjk->bik", x, w), m.einsum("bij, bj", x, v)
m.einsum("...ij,...kj->...ik", [x, y]), m.einsum("bij->j", x)
x + m.zeros(len(x), 1, 6), m.ones((len(x), 2)), m.full((len(x), 2), 3)
m.full((2,), 0.5), m.ones(2, dtype=i.dtype)
m.zeros_like(x), m.ones_like(i), m.full_like(x, 2)
m.zeros_like(x, dtype=b.dtype), m.tensor([[1, 2]]), m.tensor(0.5)
m.arange(len(x)), m.arange(1, len(x) + 1), m.arange(9, 2, -3)
m.arange(0, 1, 0.25), m.arange(3, dtype=x.dtype)
m.eye(len(x)), m.eye(2, 3), (v @ v.T).masked_fill(m.eye(len(v)).bool(), 0), m.ones(4, 4).tril() @ x
F.pad(x, (1, 2)), F.pad(x, (0, -1, 2, 0), value=1.5)
F.pad(x, (2, 1), "reflect"), F.pad(z, (1, 2, 0, 1), "replicate")
F.pad(z, (1, 2, 3, 1), "circular"), F.pad(i, (1, 0), value=9)
F.interpolate(z, scale_factor=2), F.interpolate(z, (7, 4))
F.interpolate(z, scale_factor=1.7), F.interpolate(x, 9)
F.interpolate(z, (7, 9), mode="bilinear"), F.interpolate(z, 3, mode="bilinear", align_corners=True)
F.interpolate(z, scale_factor=1.7, mode="bilinear"), F.interpolate(x, scale_factor=2, mode="linear")
F.interpolate(z, (5, 11), mode="bicubic"), F.interpolate(z, 2, mode="bilinear", antialias=True)
F.interpolate(z[:, None], (3, 5, 4), mode="trilinear"), F.interpolate(z, 3, mode="bicubic", antialias=True)
F.relu(x), F.leaky_relu(x, 0.2), F.elu(x), F.gelu(x)
F.gelu(x, approximate="tanh"), F.silu(x), F.softplus(x, 2)
F.logsigmoid(x * 50), F.softmax(x, 1), F.log_softmax(x, -1), F.one_hot(i, 5), F.dropout(x, 0.5, False)
F.linear(x, y[0], v[0, :4]), F.normalize(x), F.normalize(x * 0, 1, -1, 0.5), F.cosine_similarity(x, y, -1)
F.scaled_dot_product_attention(z, z * 2, -z)
F.scaled_dot_product_attention(z, z, z, is_causal=True, scale=0.3)
F.scaled_dot_product_attention(z, z, z, b[:, None, :, :4])
F.scaled_dot_product_attention(z, z, z, x[0, :, :4])
F.max_pool2d(z, 2), F.avg_pool2d(z, 3, 1, 1), F.adaptive_avg_pool2d(z, 2), F.max_pool1d(x, 3, 2)
""".strip().splitlines()


def as_function(source, library):
    code = compile(source, "<row>", "eval")
    names = [name for name in INPUTS if name in code.co_names]
    scope = {"m": library, "F": library.nn.functional, "np": np}
    return names, lambda *inputs: eval(code, scope | dict(zip(names, inputs, strict=True)))


@pytest.mark.filterwarnings("error::onward.OnwardWarning")
@pytest.mark.parametrize("source", ROWS, ids=lambda source: source[:40])
def test_agrees_with_pytorch_in_value_gradient_and_export(source, tmp_path):
    (names, ours), (_, theirs) = as_function(source, onward), as_function(source, torch)
    make_inputs = partial(draw, [INPUTS[name] for name in names])
    assert_gradients_agree(ours, theirs, make_inputs(BATCH))
    assert_export_agrees(Applied(ours), theirs, make_inputs, tmp_path / "model.onnx")


def test_slices_follow_python_also_backward():
    x = np.arange(5, dtype=np.float32)
    bounds = None, -9, -5, -1, 0, 2, 9
    parts = [slice(start, stop, step) for start in bounds for stop in bounds for step in (-2, -1, 3)]
    for part, found in zip(parts, Applied(lambda t: list(map(t.__getitem__, parts)))(x), strict=True):
        assert found.tolist() == x[part].tolist(), part


def test_arrays_and_numpy_numbers_are_operands_on_either_side():
    x, row = np.ones((2, 3), np.float32), np.arange(3.0)
    found = Applied(lambda t: (row * t, t - row, np.float64(2) / t, row[:2] @ t, t * [1, 2, 3]))(x)
    for ours, wanted in zip(found, (row * x, x - row, 2 / x, row[:2] @ x, x * [1, 2, 3]), strict=True):
        assert ours.dtype == np.float32
        assert ours.tolist() == wanted.tolist()


def test_constants_work_outside_a_forward():
    weight = onward.nn.Parameter(onward.ones(2, 3).tril() * 0.5)
    assert weight.tolist() == [[0.5, 0, 0], [0.5, 0.5, 0]]
    total = onward.arange(4).sum()
    assert (total.item(), int(total), float(total), bool(total)) == (6, 6, 6.0, True)
    assert {weight: 1}[weight] == 1
    assert weight not in (None,)


def test_a_constant_does_not_follow_its_array():
    array = np.zeros(2, np.float32)
    constant = onward.tensor(array)
    array += 1
    assert constant.tolist() == [0, 0]


def test_a_constant_keeps_the_digits_of_its_dtype():
    assert onward.tensor([0.1], dtype="float64").tolist() == [0.1]
    assert onward.full((1,), 0.1, dtype="float64").tolist() == [0.1]
