"""Tiny decoders with the structure of real files, and the same networks in PyTorch."""

import io
import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.nn import functional

from tests.cli.tasks.material import write_lines
from tests.frontend.imported.files_and_runs import normal

WORDS = [
    "<pad>",
    "<s>",
    "</s>",
    "<unk>",
    "system",
    "user",
    "assistant",
    "yes",
    "no",
    *(f"w{n}" for n in range(71)),
]
VOCABULARY, WIDTH, HEADS, KEY_HEADS, SIZE, LAYERS, CONTEXT = len(WORDS), 32, 4, 2, 16, 2, 128
TEMPLATE = """{{ bos_token }} system w1 w2 {{ eos_token }}
{% for message in messages %}
{% if message.role not in ["user", "assistant"] %}{{ raise_exception("Unknown role") }}{% endif %}
{{ bos_token }} {{ message.role }} {% generation %}{{ message.content }}{% endgeneration %} {{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }} assistant {% endif %}"""
ANGLES = np.outer(np.arange(CONTEXT), 100.0 ** -(np.arange(SIZE // 2) / (SIZE // 2))).astype(np.float32)
MATRICES = {
    "attn.qkv_proj": ((HEADS + 2 * KEY_HEADS) * SIZE, WIDTH),
    "attn.o_proj": (WIDTH, HEADS * SIZE),
    "mlp.gate_proj": (64, WIDTH),
    "mlp.up_proj": (64, WIDTH),
    "mlp.down_proj": (WIDTH, 64),
}


def write_folder(folder, model, config):
    Path(folder).mkdir()
    onnx.save(model, f"{folder}/model.onnx", save_as_external_data=True, location="model.onnx.data")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    pieces = {
        "type": "WordPiece",
        "unk_token": "<unk>",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 99,
    }
    files = config | {
        "tokenizer": {
            "version": "1.0",
            "added_tokens": [{"id": n, "content": token, **flags} for n, token in enumerate(WORDS[:4])],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
            "model": pieces | {"vocab": {token: n for n, token in enumerate(WORDS)}},
        },
        "tokenizer_config": {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE},
    }
    for name, content in files.items():
        Path(folder, f"{name}.json").write_text(json.dumps(content))


def write_llama(folder, precision):
    """As onnxruntime-genai's builder writes it. Returns each matrix as [outputs, inputs], dequantised."""
    dtype = np.float16 if precision == "fp16" else np.float32
    nodes, stored, matrices = [], {"one": np.array([1]), "axis": np.array(1)}, {}

    def op(kind, *inputs, outputs=None, **attrs):
        outputs = outputs or [f"t{len(nodes)}"]
        domain = "com.microsoft" if kind.startswith(("Group", "Skip", "MatMulN", "GatherB")) else ""
        nodes.append(helper.make_node(kind, inputs, outputs, f"/{kind}{len(nodes)}", domain=domain, **attrs))
        return outputs[0]

    def store(name, shape):
        matrix = normal(*shape, seed=len(matrices)) / shape[1] ** 0.5
        if precision != "int4":
            matrices[name], stored[f"{name}.MatMul.weight"] = matrix.astype(dtype), matrix.T.astype(dtype)
            return
        blocks = matrix.reshape(shape[0], -1, 32)
        scales = np.abs(blocks).max(-1, keepdims=True) / 7
        codes = (blocks / scales).round().astype(np.int8)
        matrices[name], packed = (codes * scales).reshape(shape), (codes + 8).astype(np.uint8)
        stored[f"{name}.MatMul.weight_Q4"] = packed[..., ::2] | packed[..., 1::2] << 4
        stored[f"{name}.MatMul.weight_scales"] = scales[..., 0]

    def linear(x, name, **options):
        if precision != "int4":
            return op("MatMul", x, f"{name}.MatMul.weight", **options)
        sizes = dict(zip("NK", matrices[name].shape, strict=True))
        return op(
            "MatMulNBits",
            x,
            f"{name}.MatMul.weight_Q4",
            f"{name}.MatMul.weight_scales",
            block_size=32,
            **sizes,
            **options,
        )

    def norm(x, skip):
        stored[name := f"norm{len(nodes)}.weight"] = np.ones(WIDTH, dtype)
        outputs = [f"n{len(nodes)}", "", "", f"s{len(nodes)}"]
        return op("SkipSimplifiedLayerNormalization", x, skip, name, outputs=outputs, epsilon=1e-5), outputs[
            3
        ]

    store("lm_head", (VOCABULARY, WIDTH))
    stored |= {"cos_cache": np.cos(ANGLES).astype(dtype), "sin_cache": np.sin(ANGLES).astype(dtype)}
    last = op("Cast", op("Sub", op("ReduceSum", "attention_mask", "one", keepdims=0), "one"), to=6)
    total = op("Cast", op("Gather", op("Shape", "attention_mask"), "axis"), to=6)
    if precision == "int4":
        stored["rows"] = np.array([VOCABULARY, WIDTH // 2])
        table = op("Reshape", "lm_head.MatMul.weight_Q4", "rows")
        x = op(
            "GatherBlockQuantized", table, "input_ids", "lm_head.MatMul.weight_scales", bits=4, block_size=32
        )
    else:
        x = op("Gather", op("Transpose", "lm_head.MatMul.weight"), "input_ids")
    stored["first.weight"] = np.ones(WIDTH, dtype)
    h, caches = op("SimplifiedLayerNormalization", x, "first.weight", epsilon=1e-5), []
    for layer in range(LAYERS):
        name, own = f"model.layers.{layer}", [f"{layer}.key", f"{layer}.value"]
        caches += own
        for part, shape in MATRICES.items():
            store(f"{name}.{part}", shape)
        inputs = (
            linear(h, f"{name}.attn.qkv_proj"),
            "",
            "",
            *(f"past_key_values.{c}" for c in own),
            last,
            total,
        )
        outputs = [f"a{layer}", *(f"present.{c}" for c in own)]
        heads = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "do_rotary": 1}
        h = op("GroupQueryAttention", *inputs, "cos_cache", "sin_cache", outputs=outputs, **heads)
        h, x = norm(x, linear(h, f"{name}.attn.o_proj"))
        gate = linear(h, f"{name}.mlp.gate_proj")
        h = op("Mul", op("Mul", gate, op("Sigmoid", gate)), linear(h, f"{name}.mlp.up_proj"))
        h, x = norm(x, linear(h, f"{name}.mlp.down_proj"))
    linear(h, "lm_head", outputs=["logits"])
    port, kind = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    inputs = [port("input_ids", 7, ["batch", "length"]), port("attention_mask", 7, ["batch", "total"])]
    inputs += [port(f"past_key_values.{c}", kind, ["batch", KEY_HEADS, "past", "size"]) for c in caches]
    outputs = [port("logits", kind, ["batch", "length", VOCABULARY])]
    outputs += [port(f"present.{c}", kind, ["batch", KEY_HEADS, "total", "size"]) for c in caches]
    graph = helper.make_graph(
        nodes, "llama", inputs, outputs, [numpy_helper.from_array(a, n) for n, a in stored.items()]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    decoder = {
        "filename": "model.onnx",
        "head_size": SIZE,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
    }
    config = {"model": {"type": "llama", "context_length": CONTEXT, "eos_token_id": 2, "decoder": decoder}}
    write_folder(
        folder, helper.make_model(graph, opset_imports=opsets, ir_version=10), {"genai_config": config}
    )
    return {name: torch.tensor(matrix).float() for name, matrix in matrices.items()}


def llama(matrices, ids):
    """The logits of one row."""

    def rotated(x):
        (a, b), angles = x.chunk(2, -1), torch.tensor(ANGLES[: len(ids)])
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    def norm(x):
        return functional.rms_norm(x, [WIDTH], eps=1e-5)

    x = matrices["lm_head"][ids]
    for layer in range(LAYERS):
        qkv, out, gate, up, down = (matrices[f"model.layers.{layer}.{part}"].T for part in MATRICES)
        q, k, v = (
            (norm(x) @ qkv).unflatten(1, (-1, SIZE)).transpose(0, 1).split([HEADS, KEY_HEADS, KEY_HEADS])
        )
        h = functional.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + h.transpose(0, 1).flatten(1) @ out
        x = x + (functional.silu(norm(x) @ gate) * (norm(x) @ up)) @ down
    return norm(x) @ matrices["lm_head"].T


class Gpt(nn.Module):
    """Learned positions, standard ops, and a head that the exporter makes a transposed copy."""

    def __init__(self, *, stores_mask):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer(
            "causal", torch.ones(1, 1, CONTEXT, CONTEXT).tril().bool() if stores_mask else None
        )
        self.wte, self.wpe, self.norm = (
            nn.Embedding(VOCABULARY, WIDTH),
            nn.Embedding(CONTEXT, WIDTH),
            nn.LayerNorm(WIDTH),
        )
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.wte.weight.data /= 4

    def forward(self, ids, mask, key, value, positions=None):
        places = torch.arange(mask.shape[1])
        x = self.wte(ids) + self.wpe(places[key.shape[2] :] if positions is None else positions)
        q, k, v = (part.reshape(*ids.shape, 2, SIZE).transpose(1, 2) for part in self.qkv(x).split(WIDTH, -1))
        k, v = torch.cat([key, k], 2), torch.cat([value, v], 2)
        sees = (places <= places[key.shape[2] :, None]) & (mask[:, None, None] > 0)
        if self.causal is not None:
            sees = sees & self.causal[..., key.shape[2] : mask.shape[1], : mask.shape[1]]
        h = (q @ k.transpose(2, 3) / 4 + torch.where(sees, 0, torch.finfo().min)).softmax(-1) @ v
        return (
            self.norm(x + functional.gelu(self.mix(h.transpose(1, 2).flatten(2)))) @ self.wte.weight.T,
            k,
            v,
        )

    def logits(self, ids):
        empty = torch.zeros(1, 2, 0, SIZE)
        return self(ids[None], torch.ones(1, len(ids)), empty, empty)[0][0]


def write_gpt(folder, form):
    """As optimum exports it: with `positions`, without, with a `stored mask`, or `merged` under an If."""
    net, ids, past = (
        Gpt(stores_mask=form == "stored mask").eval(),
        torch.ones(2, 3).long(),
        torch.zeros(2, 2, 4, SIZE),
    )
    example = (ids, torch.ones(2, 7).long(), past, past.clone(), ids.clone())[: 4 if form == "rows" else 5]
    axes = {"input_ids": {1: "length"}, "attention_mask": {1: "total"}}
    axes |= {f"past_key_values.0.{kind}": {2: "past"} for kind in ("key", "value")}
    axes |= {} if form == "rows" else {"position_ids": {1: "length"}}
    outputs = {"logits": {1: "length"}, "present.0.key": {2: "total"}, "present.0.value": {2: "total"}}
    dynamic = {name: {0: "batch"} | own for name, own in (axes | outputs).items()}
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(axes), "output_names": list(outputs), "dynamic_axes": dynamic}
        torch.onnx.export(net, example, content := io.BytesIO(), dynamo=False, **names)
    model = onnx.load_from_string(content.getvalue())
    if form == "merged":
        graph = model.graph
        branches = {f"{side}_branch": _renamed(graph, side) for side in ("then", "else")}
        del graph.node[:]
        graph.node.append(helper.make_node("If", ["use_cache_branch"], list(outputs), **branches))
        graph.input.append(helper.make_tensor_value_info("use_cache_branch", 9, [1]))
    write_folder(folder, model, {"config": {"model_type": "gpt2", "n_positions": CONTEXT, "eos_token_id": 2}})
    return net


def _renamed(graph, prefix):
    branch = helper.make_graph(graph.node, prefix, [], graph.output)
    inner = {name for node in branch.node for name in node.output}
    for node in branch.node:
        node.input[:], node.output[:] = (
            [f"{prefix}/{n}" if n in inner else n for n in names] for names in (node.input, node.output)
        )
    for output in branch.output:
        output.name = f"{prefix}/{output.name}"
    return branch


def write_chats(path="chats.jsonl", count=16):
    """Whether the question ends in w0. Every fourth chat has two turns."""
    generator, chats = np.random.default_rng(0), []
    for number in range(count):
        chats.append([])
        for turn in range(1 + (number % 4 == 3)):
            words = [
                *generator.choice(WORDS[9:], generator.integers(1, 20)),
                ["w0", "w3"][(number + turn) % 2],
            ]
            chats[-1] += [("user", " ".join(words)), ("assistant", "yes w5" if words[-1] == "w0" else "no")]
    write_lines(path, [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in chats])
    return chats


def mean_loss(logits_of, chats):
    """Row by row, over the assistant's tokens."""
    losses = []
    for chat in chats:
        words, counted = ["<s>", "system", "w1", "w2", "</s>"], [False] * 5
        for role, content in chat:
            words += ["<s>", role, *content.split(), "</s>"]
            counted += [False, False] + [role == "assistant"] * (len(content.split()) + 1)
        ids = torch.tensor(list(map(WORDS.index, words)))
        losses.append(functional.cross_entropy(logits_of(ids)[:-1], ids[1:], reduction="none")[counted[1:]])
    return torch.cat(losses).mean()
