import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onward
from onward.errors import ModelError
from onward.frontend.imported.files import saving, validation
from tests.frontend.imported.files_and_runs import (
    close,
    dense,
    exported,
    initializers,
    model_from,
    normal,
    run,
    train,
)

X, LABELS = normal(4, 32), np.array([0, 1, 2, 0])


def save_external(folder, location="model.onnx.data"):
    model = model_from(
        "wide (float[N, 32] x) => (float[N, 16] y) { h = MatMul(x, w) y = Add(h, b) }",
        {"w": normal(32, 16), "b": normal(16)},
    )
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location=location)
    return folder / "model.onnx"


def point_at(path, location):
    model = onnx.load(path, load_external_data=False)
    next(
        entry for entry in model.graph.initializer[0].external_data if entry.key == "location"
    ).value = location
    path.write_bytes(model.SerializeToString())


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"PK\x03\x04rest", "PyTorch or Keras checkpoint"),
        (b"\x80\x04\x95", "pickle"),
        (b"<!DOCTYPE html>", "web page"),
        (b'\x10\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"a,b\n1,2\n", "not an ONNX model"),
        (numpy_helper.from_array(normal(3)).SerializeToString(), "cut off or damaged"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        onward.load(tmp_path / "m.onnx")


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole = dense().SerializeToString()
    for length in range(1, len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        with pytest.raises(ModelError, match="cut off"):
            onward.load(tmp_path / "m.onnx")


def test_what_is_no_model_is_refused(tmp_path):
    save_external(tmp_path)
    for source, message in [
        (tmp_path, r"folder.*model\.onnx"),
        (tmp_path / "no.onnx", "not exist"),
        (3, "not a int"),
    ]:
        with pytest.raises(ModelError, match=message):
            onward.load(source)


def test_a_damaged_graph_is_refused():
    dangling = model_from("g (float[1] x) => (float[1] y) { y = Add(x, nowhere) }")
    cyclic = model_from("g (float[1] x) => (float[1] y) { a = Add(x, y) y = Relu(a) }")
    short = dense()
    short.graph.initializer[0].raw_data = b"1234"
    for model, message in [(dangling, "nowhere"), (cyclic, "cycle"), (short, "do not fill")]:
        with pytest.raises(ModelError, match=message):
            onward.load(model)


@pytest.mark.parametrize(("name", "message"), [("nowhere", "nowhere"), ("", "has no name")])
def test_a_body_that_returns_nothing_is_refused(name, message):
    branch = "b () => (float[1] z) { z = Relu(x) }"
    node = f"If(c) <then_branch = {branch}, else_branch = {branch}>"
    model = model_from(f"g (float[1] x, bool c) => (float[1] y) {{ y = {node} }}")
    model.graph.node[0].attribute[0].g.output[0].name = name
    with pytest.raises(ModelError, match=message):
        onward.load(model)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Cast(x)", "lacks its attribute to"),
        ("Elu<alpha = [1]>(x)", "wrong type"),
        ("Add(x)", "lacks an input"),
    ],
)
def test_a_malformed_node_is_refused(node, message):
    with pytest.raises(ModelError, match=message):
        onward.load(model_from(f"g (float[1] x) => (float[1] y) {{ y = {node} }}"))


def test_a_name_that_is_not_text_is_refused(tmp_path):
    (tmp_path / "m.onnx").write_bytes(dense().SerializeToString().replace(b"first", b"f\xffrst"))
    with pytest.raises(ModelError, match="not valid text"):
        onward.load(tmp_path / "m.onnx")


def test_nodes_out_of_order_are_sorted():
    model = model_from("g (float[2] x) => (float[2] y) { y = Neg(a) a = Relu(x) }")
    close(onward.load(model)(np.float32([1, -1])), [-1, 0])


def test_unknown_ops_are_listed_at_once():
    model = model_from(
        "g (float[1] x) => (float[1] y) { a = Relu(x) b = my.Foo(a) y = Bar(b) }", domains='"my" : 1'
    )
    with pytest.raises(ModelError, match=r"my\.Foo.*Bar"):
        onward.load(model)
    close(onward.load(model, outputs=["a"])(np.float32([-1])), [0])


def test_a_future_opset_is_refused():
    with pytest.raises(ModelError, match="Upgrade onnx"):
        onward.load(model_from("g (float[1] x) => (float[1] y) { y = Relu(x) }", opset=999))


def test_limits_on_size(monkeypatch):
    huge = dense()
    huge.graph.initializer[0].dims[:] = [1 << 20, 1 << 20]
    with pytest.raises(ModelError, match="over the limit"):
        onward.load(huge)
    filled = model_from(
        "g (float[1] x) => (float[1] y) { z = ConstantOfShape(shape) s = ReduceSum(z) y = Add(x, s) }",
        {"shape": [1 << 20, 1 << 20]},
    )
    with pytest.raises(ModelError, match="over the limit"):
        onward.load(filled)(np.float32([1]))
    monkeypatch.setattr(validation, "MAX_NODES", 2)
    with pytest.raises(ModelError, match="more nodes"):
        onward.load(dense())


@pytest.mark.parametrize("depth", [validation.MAX_NESTING + 1, 200])
def test_limit_on_nesting(tmp_path, depth):
    model = model_from("g (bool x) => (bool y) { y = Not(x) }")
    graph = model.graph
    for _ in range(depth):
        graph = (
            graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        )
        graph.name = "branch"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="deeper than the limit"):
        onward.load(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("last", "message"), [("Relu(x)", "expand to more nodes"), ("my.F0(x)", "calls itself")]
)
def test_functions_that_never_end_are_refused(last, message):
    head = '<domain: "my", opset_import: ["" : 18, "my" : 1]>'
    doubling = [f"{head} F{i} (x) => (y) {{ a = my.F{i + 1}(x) y = my.F{i + 1}(a) }}" for i in range(40)]
    text = [
        "g (float[1] x) => (float[1] y) { y = my.F0(x) }",
        *doubling,
        f"{head} F40 (x) => (y) {{ y = {last} }}",
    ]
    with pytest.raises(ModelError, match=message):
        onward.load(model_from("\n".join(text), domains='"my" : 1'))


def test_a_proto_and_a_graphsurgeon_graph_stay_as_they_are(tmp_path):
    surgeon = pytest.importorskip("onnx_graphsurgeon")
    proto, x = dense(), normal(4, 6)
    graph = surgeon.import_onnx(dense())
    for source in (proto, graph):
        model = onward.load(source)
        close(model(x), run(proto, x)[0])
        train(model.new_head(5), x, LABELS)
        exported(model, tmp_path)
    assert proto == dense()
    close(run(surgeon.export_onnx(graph), x)[0], run(proto, x)[0])


def test_a_sparse_initializer_is_a_weight():
    model = model_from("g (float[N, 2] x) => (float[N, 2] y) { y = MatMul(x, w) }")
    values, places = (
        numpy_helper.from_array(np.float32([3]), "w"),
        numpy_helper.from_array(np.array([[0, 1]])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 2]))
    close(onward.load(model).state_dict()["w"], [[0, 3], [0, 0]])


@pytest.mark.parametrize("location", ["model.onnx.data", "tuned.onnx.data"])
def test_external_data_round_trips_beside_its_source(tmp_path, location):
    model = onward.load(save_external(tmp_path, location))
    before = contents(tmp_path)
    train(model, X, LABELS)
    onward.export(model, tmp_path / "tuned.onnx")
    after = contents(tmp_path)
    assert len(after) == 4
    assert before.items() <= after.items()
    assert onnx.load(tmp_path / "tuned.onnx", load_external_data=False).graph.initializer[0].external_data
    close(run(onnx.load(tmp_path / "tuned.onnx"), X)[0], model(X))
    with pytest.raises(onward.OnwardError, match="another name"):
        onward.export(model, tmp_path / location)


def test_missing_and_short_external_data(tmp_path):
    path = save_external(tmp_path)
    with pytest.raises(ModelError, match="Give the path"):
        onward.load(onnx.load(path, load_external_data=False))
    data = tmp_path / "model.onnx.data"
    for content, message in [
        (bytes(100), "cut short"),
        (b"", "cut short"),
        (b"version https://git-lfs.", "LFS"),
    ]:
        data.write_bytes(content)
        with pytest.raises(ModelError, match=message):
            onward.load(path)
    data.unlink()
    with pytest.raises(ModelError, match=r"model\.onnx\.data.*missing"):
        onward.load(path)


@pytest.mark.parametrize(
    "location", ["../other.bin", "..\\other.bin", "{absolute}", "link.bin", "up/other.bin"]
)
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    path = save_external(tmp_path / "model")
    other = (tmp_path / "model/model.onnx.data").rename(tmp_path / "other.bin")
    (tmp_path / "model/link.bin").symlink_to(other)
    (tmp_path / "model/up").symlink_to(tmp_path)
    point_at(path, location.format(absolute=other))
    with pytest.raises(ModelError, match="outside its folder"):
        onward.load(path)


def test_a_hugging_face_snapshot_loads(tmp_path):
    path = save_external(tmp_path / "blobs")
    expected = onward.load(path)(X)
    snapshot = tmp_path / "snapshots/main/onnx"
    snapshot.mkdir(parents=True)
    for number, name in enumerate(["model.onnx", "model.onnx.data"]):
        (tmp_path / "blobs" / name).rename(tmp_path / f"blobs/{number}")
        (snapshot / name).symlink_to(f"../../../blobs/{number}")
    close(onward.load(snapshot / "model.onnx")(X), expected)


def test_a_failed_write_leaves_the_old_files(tmp_path, monkeypatch):
    model = onward.load(save_external(tmp_path))
    onward.export(model, tmp_path / "tuned.onnx")
    before = contents(tmp_path)
    train(model, X, LABELS)

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(onward.OnwardError, match="No space"):
        onward.export(model, tmp_path / "tuned.onnx")
    assert contents(tmp_path) == before


def test_a_model_too_large_for_one_file_gets_external_data(tmp_path, monkeypatch):
    model = onward.load(onnx.load(save_external(tmp_path / "source")))
    monkeypatch.setattr(saving, "_MAX_INLINE_BYTES", 100)
    close(initializers(exported(model, tmp_path))["w"], normal(32, 16))
    assert (tmp_path / "exported.onnx.data").stat().st_size == 32 * 16 * 4


@pytest.mark.long
def test_weights_over_two_gigabytes(tmp_path):
    rows, width = 2_200_000, 256
    table = np.memmap(tmp_path / "model.onnx.data", np.float32, "w+", shape=(rows, width))
    ids = np.array([0, 7, rows - 1])
    table[ids] = normal(3, width)
    table.flush()
    model = model_from(
        "big (int64[N] ids) => (float[N, 3] y) { h = Gather(table, ids) y = MatMul(h, w) }",
        {"w": normal(width, 3)},
    )
    stored = model.graph.initializer.add(name="table", data_type=TensorProto.FLOAT, dims=[rows, width])
    stored.data_location = TensorProto.EXTERNAL
    stored.external_data.add(key="location", value="model.onnx.data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    written = {file: file.stat().st_mtime_ns for file in tmp_path.iterdir()}

    loaded = onward.load(tmp_path / "model.onnx").freeze("table")
    first, second = train(loaded, ids, np.array([0, 1, 2]), lr=0.01, steps=2)
    onward.export(loaded, tmp_path / "tuned.onnx")

    assert second < first
    assert (tmp_path / "tuned.onnx.data").stat().st_size > 1 << 31
    assert written == {file: file.stat().st_mtime_ns for file in written}
    weight = dict(loaded.named_parameters())["w"].numpy()
    close(onward.load(tmp_path / "tuned.onnx")(ids), table[ids] @ weight, 1e-4)
