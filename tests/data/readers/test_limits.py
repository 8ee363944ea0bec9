"""Files that declare too much are refused in a process that has little memory to spare."""

import io
import json
import struct
import subprocess
import sys
import tarfile
import zlib

import numpy as np
import onnx
import pytest
from numpy.lib.format import write_array_header_1_0
from onnx import helper

from onward.data.readers import limits
from onward.frontend.imported.files import validation
from tests.data.formats import csv_text, npy, parquet, picture, write, zipped

SPARE_BYTES = 1 << 29
CAPPED = """
import contextlib, io, json, resource, sys
import onward.data.readers.folders, onward.data.readers.tables
from onward.cli.jobs import files, inference, training
from onward.cli import main

with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + int(sys.argv[1])
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for command in sys.argv[2:]:
    with contextlib.redirect_stderr(io.StringIO()) as error:
        try:
            main(command.split())
        except SystemExit as end:
            print(json.dumps([end.code, error.getvalue()]))
"""


def array_header(*shape):
    content = io.BytesIO()
    write_array_header_1_0(content, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return content.getvalue()


def archive_that_unpacks_too_far():
    whole = bytearray(zipped({f"{number}.npy": npy(np.zeros(1)) for number in range(80)}))
    start = 0
    while (start := whole.find(b"PK\x01\x02", start + 1)) > 0:
        struct.pack_into("<I", whole, start + 24, 2**32 - 2)
    return bytes(whole)


def tar_that_unpacks_too_far():
    member = tarfile.TarInfo("aclImdb/train/pos/1.txt")
    member.size = 1 << 32 | 1
    return member.tobuf()


def square_png(side):
    whole = bytearray(picture(np.zeros((1, 1), np.uint8)))
    struct.pack_into(">II", whole, 16, side, side)
    struct.pack_into(">I", whole, 29, zlib.crc32(whole[12:29]))
    return bytes(whole)


def graph_of(nodes, shape=(1,)):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy")
    return helper.make_graph(nodes, "g", [x], [y])


RELU = helper.make_node("Relu", ["x"], ["y"])


def many_nodes():
    model = helper.make_model(graph_of([RELU])).SerializeToString()
    return model + b"\x3a\x02\x0a\x00" * validation.MAX_NODES  # each adds an empty node to the graph


def deep_nesting():
    graph = graph_of([RELU])
    for _ in range(validation.MAX_NESTING + 1):
        graph = graph_of([helper.make_node("If", ["x"], ["y"], then_branch=graph)])
    return helper.make_model(graph).SerializeToString()


def doubling_functions():
    def twice(level):
        call = (f"f{level - 1}", "own") if level else ("Relu", "")
        nodes = [helper.make_node(call[0], [a], [b], domain=call[1]) for a, b in ("xt", "ty")]
        return helper.make_function("own", f"f{level}", ["x"], ["y"], nodes, [helper.make_opsetid("", 18)])

    graph = graph_of([helper.make_node("f39", ["x"], ["y"], domain="own")])
    return helper.make_model(graph, functions=map(twice, range(40))).SerializeToString()


def declared_too_much():
    """By file: its content, and what the message says."""
    wide = limits.MAX_COLUMNS + 1
    return {
        "bytes.npy": (array_header(1 << 30, 1 << 20), f"limit of {limits.MAX_ARRAY_BYTES:,} bytes"),
        "rows.npy": (array_header(1 << 32), f"limit of {limits.MAX_ROWS:,} rows"),
        "row.npz": (
            zipped({"x.npy": array_header(1, 1 << 30)}),
            f"limit of {limits.MAX_ROW_BYTES:,} bytes a row",
        ),
        "hollow.npz": (zipped({"x.npy": array_header(1 << 20, 1 << 12)}), "cut short"),
        "unpacked.npz": (archive_that_unpacks_too_far(), "limit of 256 GiB"),
        "imdb/aclImdb_v1.tar.gz": (tar_that_unpacks_too_far(), "over 4 GiB"),
        "large/cat/a.png": (square_png(13_100), f"limit of {limits.MAX_PIXELS:,}"),
        "huge/cat/a.png": (square_png(2**30), f"limit of {limits.MAX_PIXELS:,}"),
        "wide.csv": (csv_text({f"c{i}": [1] for i in range(wide)}), f"limit of {limits.MAX_COLUMNS:,}"),
        "wide.jsonl": (json.dumps({"v": [0] * wide}), f"limit of {limits.MAX_COLUMNS:,}"),
        "wide.parquet": (parquet({"v": [[0] * wide]}), f"limit of {limits.MAX_COLUMNS:,}"),
        "line.csv": ("a" * (limits.MAX_LINE_LENGTH + 1), f"limit of {limits.MAX_LINE_LENGTH:,}"),
        "nodes.onnx": (many_nodes(), f"limit of {validation.MAX_NODES:,}"),
        "functions.onnx": (doubling_functions(), f"limit of {validation.MAX_NODES:,}"),
        "nested.onnx": (deep_nesting(), f"limit of {validation.MAX_NESTING}"),
        "tensor.onnx": (
            helper.make_model(graph_of([RELU], (1 << 20, 1 << 20))).SerializeToString(),
            f"limit of {validation.MAX_ELEMENTS:,}",
        ),
    }


def command_for(name):
    top = name.split("/")[0]
    return f"train {top} digits" if top.endswith(".onnx") else f"train mlp {top} --data-dir imdb"


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_limits_are_refused_under_a_memory_cap(tmp_path):
    cases = declared_too_much()
    write(tmp_path, {name: content for name, (content, _) in cases.items()})
    command = [sys.executable, "-c", CAPPED, str(SPARE_BYTES), *map(command_for, cases)]
    child = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr
    for (name, (_, phrase)), line in zip(cases.items(), child.stdout.splitlines(), strict=True):
        code, message = json.loads(line)
        assert code == 2 and name in message and phrase in message, message
