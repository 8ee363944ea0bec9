"""Small networks, and what ONNX Runtime's quantiser makes of them."""

import logging

import numpy as np
import onnx
from onnxruntime import quantization

from tests.frontend.imported.files_and_runs import model_from, normal

logging.getLogger().setLevel(logging.ERROR)


class Calibration(list):
    def get_next(self):
        return self.pop() if self else None


def convolutional():
    """It has each op for which the quantiser has an integer form."""
    weights = {
        "w1": normal(8, 3, 3, 3) / 4,
        "b1": normal(8),
        "w2": normal(8, 8, 3, 3) / 8,
        "b2": normal(8, seed=1),
    }
    weights |= {"w3": normal(16, 12) / 3, "b3": normal(12), "w4": normal(3, 12), "b4": normal(3)}
    text = """g (float[N, 3, 8, 8] x) => (float[N, 3] y) {
        [c1] a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  [r] b = Relu(a)
        [p] c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
        [pad] padded = Pad(c, pads)  [c2] d = Conv(padded, w2, b2)  [add] e = Add(c, d)
        [s] f = Sigmoid(e)  [m] h = Mul(e, f)  [l] i = LeakyRelu<alpha = 0.1>(d)
        [cat] j = Concat<axis = 1>(h, i)  [avg] k = AveragePool<kernel_shape = [3, 3]>(j)
        [gap] l = GlobalAveragePool(k)  [flat] m = Reshape(l, rows)
        [mm] n = MatMul(m, w3)  [bias] o = Add(n, b3)  [soft] q = Softmax(o)  [skip] s = Add(q, o)
        [fc] y = Gemm<transB = 1>(s, w4, b4)
    }"""
    shapes = {"rows": np.array([-1, 16]), "pads": np.array([0, 0, 1, 1] * 2)}
    return model_from(text, weights | shapes), normal(32, 3, 8, 8)


def textual():
    weights = {"table": normal(20, 32), "w1": normal(32, 32) / 5, "b1": normal(32), "w2": normal(32, 3) / 5}
    text = """g (int64[N, 5] x) => (float[N, 3] y) {
        [embed] a = Gather(table, x)  [first] b = MatMul(a, w1)  [bias] c = Add(b, b1)  [tanh] d = Tanh(c)
        [pool] e = ReduceMean<keepdims = 0>(d, axes)  [second] y = MatMul(e, w2)
    }"""
    ids = np.random.default_rng(0).integers(0, 20, (32, 5))
    return model_from(text, weights | {"axes": np.array([1])}, opset=21), ids


def recurrent():
    weights = {
        "w": normal(1, 32, 6) / 3,
        "r": normal(1, 32, 8) / 3,
        "b": normal(1, 64) / 9,
        "head": normal(8, 3),
    }
    text = """g (float[N, 4, 6] x) => (float[N, 3] y) {
        t = Transpose<perm = [1, 0, 2]>(x)  [lstm] all, h = LSTM<hidden_size = 8>(t, w, r, b)
        last = Squeeze(h, axes)  [fc] y = MatMul(last, head)
    }"""
    return model_from(text, weights | {"axes": np.array([0])}), normal(32, 4, 6)


def attending():
    weights = {
        "words": normal(20, 16),
        "places": normal(5, 16),
        "kinds": normal(2, 16),
        "gamma": 1 + normal(16) / 9,
    }
    weights |= {
        "beta": normal(16, seed=2),
        "w": normal(16, 48) / 4,
        "b": normal(48) / 9,
        "head": normal(16, 3),
    }
    text = """g (int32[N, 5] x) => (float[N, 3] y) {
        zero = Sub(x, x)
        [embed] a, lengths = com.microsoft.EmbedLayerNormalization(x, zero, words, places, kinds, gamma, beta)
        [attend] c = com.microsoft.Attention<num_heads = 2>(a, w, b)
        e = ReduceMean<keepdims = 0>(c, axes)  [fc] y = MatMul(e, head)
    }"""
    model = model_from(text, weights | {"axes": np.array([1])}, domains='"com.microsoft" : 1')
    return model, np.random.default_rng(0).integers(0, 20, (32, 5), np.int32)


def quantized(folder, network, how, **options):
    """The quantised model and its inputs."""
    model, x = network()
    source, out = folder / "float.onnx", folder / "q.onnx"
    onnx.save(model, source)
    if how == "static":
        quantization.quantize_static(source, out, Calibration([{"x": x}]), **options)
    elif how == "dynamic":
        extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(source, out, extra_options=extra, **options)
    elif how == "bnb4":
        from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

        (quantizer := MatMulBnb4Quantizer(model, block_size=16, **options)).process()
        return quantizer.model.model, x
    else:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        (quantizer := MatMulNBitsQuantizer(model, block_size=16, **options)).process()
        return quantizer.model.model, x
    return onnx.load(out), x
