"""Greedy decoding with a file's own cache, in stock ONNX Runtime."""

from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import numpy as np

from onward.errors import ModelError
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.language.ports import empty_cache, roles_of
from onward.frontend.imported.surgery.head import main_output
from onward.ir import Array
from onward.ir.ort import ON_CPU, onnxruntime


class Generator:
    def __init__(self, path: Path, file: Analysis, head_size: int, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        self._session = onnxruntime.InferenceSession(path.resolve(), options, providers=ON_CPU)
        self._roles, self._head_size = roles_of(file.inputs), head_size
        self._caches = [port for port, role in self._roles.items() if role == "cache"]
        presents = [port.name for port in file.outputs if "present" in port.name.lower()]
        if self._caches and len(presents) != len(self._caches):
            raise ModelError(f"The model takes {len(self._caches)} caches, but returns {len(presents)}.")
        self._outputs = [str(main_output(file.graph).name), *presents[: len(self._caches)]]

    def __call__(self, prompt: Sequence[int], most: int, ends: Container[int]) -> Iterator[int]:
        ids, cached = list(prompt), 0
        cache: list[Array] = [
            np.zeros(empty_cache(port, 1, self._head_size), port.dtype) for port in self._caches
        ]
        for _ in range(most):
            given = {
                "ids": [ids[cached:]],
                "mask": [[1] * len(ids)],
                "positions": [range(cached, len(ids))],
                "has_cache": [cached > 0],
            }
            feeds = {
                p.name: np.array(given[role], p.dtype) for p, role in self._roles.items() if role != "cache"
            }
            feeds |= {port.name: array for port, array in zip(self._caches, cache, strict=True)}
            logits, *cache = self._session.run(self._outputs, feeds)
            if (token := int(logits[0, -1].argmax())) in ends:
                return
            cached = len(ids) if cache else 0
            ids.append(token)
            yield token
