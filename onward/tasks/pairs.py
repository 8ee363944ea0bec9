"""Sentence embeddings, learnt from pairs of texts that belong together."""

from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from onward.data import DataInfo, Dataset, Samples
from onward.data.load import form_of
from onward.data.request import Request
from onward.data.tokenizer import Tokenizer
from onward.errors import OnwardError
from onward.frontend.imported.model import ImportedModel, add_embedding
from onward.frontend.imported.surgery.embedding import EMBEDDING
from onward.frontend.imported.wrapper import Wrapper
from onward.frontend.jit.outputs import tensors_in
from onward.frontend.losses.base import float_tensors
from onward.frontend.losses.contrastive import InBatchNegativesLoss
from onward.frontend.nn.module import Module
from onward.frontend.tensor import Tensor
from onward.ir import Array, op
from onward.models.catalog import TrainingDefaults
from onward.tasks.answers import Origins, Predictor, Table, peek_rows, table_of_numbers
from onward.tasks.task import Clues, DataSource, Task
from onward.training.metrics import Metric
from onward.training.preparation.card import Card
from onward.training.preparation.folder import TOKENIZER, Files, ModelFolder
from onward.training.preparation.inputs import with_model_names

_POOLING = "1_Pooling/config.json"  # of sentence-transformers
_RATE = 0.015  # lower than for a new task, since the model knows this one already
_QUERIES_AT_ONCE = 1024


class Pairs(Task):
    name, targets, needs_a_file = "pairs", "labels", True
    needs = "two columns of texts that belong together"
    losses = MappingProxyType({"in_batch_negatives": InBatchNegativesLoss})

    def suits(self, clues: Clues) -> bool:
        source = clues.source
        if not (source and form_of(source.name) == "table"):
            return False
        if not (isinstance(source.request.encoder, Tokenizer) or source.folder.find(TOKENIZER)):
            return False
        from onward.data.readers.tables.pairs import holds_pairs

        stored = source.request.like and source.request.like.table
        return not (stored and stored.labels) and holds_pairs(source.path, source.request)

    def read(self, source: DataSource) -> Dataset:
        from onward.data.readers.tables.pairs import load_pairs

        return load_pairs(source.path, source.request, source.tokenizer)

    def read_unlabelled(self, source: DataSource) -> tuple[Samples, DataInfo, Origins | None]:
        """Pairs get their similarity, and single texts their embedding."""
        if len(source.request.text) != 1 and self.suits(Clues(None, source=source)):
            return (data := self.read(source)).train, data.info, None
        like = source.request.like and replace(source.request.like, table=None)
        return super().read_unlabelled(replace(source, request=replace(source.request, like=like)))

    def accepts(self, data: Dataset, request: Request) -> bool:
        return True

    def shape(self, model: ImportedModel, data: Dataset, classes: int | None, folder: ModelFolder) -> None:
        if classes:
            raise OnwardError(
                "Sentence embeddings have no classes. Leave out --classes, or name the labels with --label."
            )
        add_embedding(model, from_first_token=bool(folder.json(_POOLING).get("pooling_mode_cls_token")))

    def wrap(self, model: Module, card: Card) -> Module:
        if isinstance(model, ImportedModel):  # a file that is scored before any training
            add_embedding(model, from_first_token=False)
        return _Embeddings(model)

    def recipes(self, builtin: str | None, info: DataInfo, *, fine_tunes: bool) -> list[TrainingDefaults]:
        recipes = super().recipes(builtin, info, fine_tunes=fine_tunes)
        return [replace(recipe, lr=_RATE) for recipe in recipes] if fine_tunes else recipes

    def prepare(self, samples: Samples, model: Module, card: Card, origin: str) -> Samples:
        return with_model_names(samples.with_info(None), model, card.info)

    def files(self, folder: ModelFolder, card: Card) -> Files:
        return folder.copies(["modules.json", "sentence_bert_config.json", _POOLING])

    def metrics(self, info: DataInfo, loss: str) -> list[str | Metric]:
        return [Metric(_retrieved, "recall1", maximize=True, percent=True)]

    def answers(self, predictor: Predictor, samples: Samples) -> Table:
        if next(iter(samples.take([0]).inputs.values())).ndim == 2:
            return table_of_numbers(predictor.run(samples), None)
        _, rows = peek_rows(predictor.run(samples))
        return Table(["similarity"], ([round(float(row[0] @ row[1]), 4)] for row in rows))


class _Embeddings(Wrapper):
    """Takes [rows, tokens] or [rows, texts, tokens], and gives a unit vector for each text."""

    def forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        *leading, length = next(iter((*args, *kwargs.values()))).shape
        named = {name: x.reshape(-1, length) for name, x in kwargs.items()}
        output = self.model(*(x.reshape(-1, length) for x in args), **named)
        vectors = tensors_in(output).get(EMBEDDING, float_tensors(output)[0]).value
        return Tensor(op.LpNormalization(vectors, axis=-1).reshape([*leading, -1]))


def _retrieved(vectors: Array, ids: Array) -> float:
    """The share of the queries whose nearest answer, among those of all rows, is one of their own."""
    answers, answer_ids = vectors[:, 1:].reshape(-1, vectors.shape[-1]), ids[:, 1:].ravel()
    parts = np.array_split(vectors[:, 0], -(-len(vectors) // _QUERIES_AT_ONCE))
    nearest = np.concatenate([(queries @ answers.T).argmax(1) for queries in parts])
    right = set(map(tuple, ids[:, :2].tolist()))
    return float(
        np.mean(
            [pair in right for pair in zip(ids[:, 0].tolist(), answer_ids[nearest].tolist(), strict=True)]
        )
    )
