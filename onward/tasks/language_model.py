"""Language modelling: a decoder learns to give the next token of chats or of plain text."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from types import MappingProxyType
from typing import Any

from onward.data import DataInfo, Dataset, Samples
from onward.data.language.packing import packed
from onward.data.readers.files import JSON_SUFFIXES, errors_about
from onward.data.request import Request
from onward.data.text import TextFile
from onward.errors import OnwardError, printable
from onward.frontend.imported.analysis.weights import Weight
from onward.frontend.imported.language.generation import Generator
from onward.frontend.imported.language.next_token import NextToken, can_pack, can_share
from onward.frontend.imported.model import ImportedModel, analysis_of, path_of
from onward.frontend.imported.surgery.sharing import equal_weights
from onward.frontend.nn.module import Module
from onward.models.catalog import TrainingDefaults
from onward.tasks.answers import Predictor, Table
from onward.tasks.task import Clues, DataSource, Prediction, Task, texts_in
from onward.training.metrics import Metric
from onward.training.preparation.card import Card
from onward.training.preparation.folder import ModelFolder
from onward.training.preparation.language import Language

_BATCH_SIZE, _EPOCHS = 4, 3


@dataclass(frozen=True)
class NextTokenLoss:
    """`NextToken` computes it, since only there can the head run in chunks."""

    is_log_likelihood = True

    def __call__(self, output: Any, target: None) -> Any:
        return output


class LanguageModel(Task):
    name, targets, needs_a_file, is_slow_to_score = "lm", "labels", True, True
    needs = "JSON Lines of messages, of prompts and completions or of texts, or a text file"
    losses = MappingProxyType({"next_token": NextTokenLoss})

    def suits(self, clues: Clues) -> bool:
        source = clues.source
        is_text = source and source.path.suffix.lower() in (*JSON_SUFFIXES, ".txt", ".md")
        return bool(source and is_text and generates(source) and not source.request.label)

    def read(self, source: DataSource) -> Dataset:
        from onward.data.readers.chats import load_chats

        return load_chats(
            source.path, source.request, _language(source).writer(source.request, source.folder)
        )

    def accepts(self, data: Dataset, request: Request) -> bool:
        return True

    def shape(self, model: ImportedModel, data: Dataset, classes: int | None, folder: ModelFolder) -> None:
        """An exporter may have made a copy of an embedding that was tied to the head."""
        if classes:
            raise OnwardError(
                "A language model keeps its head. Leave out --classes, or name labels with --label."
            )
        for leader, _, copy in list(equal_weights([[weight] for weight in _vocabulary_weights(model)])):
            model.tie(leader.name, copy.name)

    def spare_from_lora(self, model: ImportedModel) -> None:
        for weight in _vocabulary_weights(model):
            assert weight.holder is not None
            weight.holder.frozen = True

    def options(self, folder: ModelFolder) -> dict[str, Any]:
        return vars(Language.of(folder))

    def wrap(self, model: Module, card: Card) -> Module:
        return NextToken(_file(model))

    def recipes(self, builtin: str | None, info: DataInfo, *, fine_tunes: bool) -> list[TrainingDefaults]:
        recipes = [TrainingDefaults("adamw", 2e-4, weight_decay=0)]
        recipes = super().recipes(builtin, info, fine_tunes=True) if fine_tunes else recipes
        return [replace(recipe, batch_size=_BATCH_SIZE, epochs=_EPOCHS) for recipe in recipes]

    def prepare(self, samples: Samples, model: Module, card: Card, origin: str) -> Samples:
        file = analysis_of(_file(model))
        return packed(samples, "shared" if can_share(file) else "packed" if can_pack(file) else "rows")

    def metrics(self, info: DataInfo, loss: str) -> list[str | Metric]:
        return ["perplexity"]

    def predict(self, asked: Prediction) -> bool:
        """One text gets its answer as plain text, word by word on a terminal. Several get a table."""
        from onward.data.readers.tables.json_lines import json_objects

        source, request, model = asked.source, asked.source.request, _file(asked.model())
        if asked.out and asked.out.suffix.lower() not in self.suffixes:
            raise OnwardError(f"Cannot tell what to write into {asked.out}. End its name in .csv or .jsonl.")
        language, path = _language(source), path_of(model)
        writer = language.writer(request, source.folder)
        writer = replace(writer, template=None) if asked.card.info and not asked.card.info.is_chat else writer
        with errors_about(source.name if source.path.suffix.lower() in JSON_SUFFIXES else "The prompt"):
            if is_file := source.path.suffix.lower() in JSON_SUFFIXES:
                rows = list(islice(json_objects(TextFile(source.path, request.encoding)), request.limit))
            else:
                texts = texts_in(source.name, request.encoding)[: request.limit]
                rows = [(f"Text {n}", {"prompt": text}) for n, text in enumerate(texts, 1)]
            prompts = [language.checked(writer, row, place) for place, row in rows]
        assert path is not None
        generate = Generator(path, analysis_of(model), language.head_size, asked.choice.threads)

        def answer(prompt: list[int]) -> Iterator[str]:
            """The text so far, after each token."""
            ids = []
            yield ""
            for token in generate(
                prompt, min(asked.max_new_tokens, language.context - len(prompt)), language.ends(writer)
            ):
                ids.append(token)
                yield writer.tokenizer.decode(ids)

        if is_file or asked.out or len(prompts) > 1:
            asked.deliver(
                Table(["answer"], ([[*answer(p)][-1]] for p in prompts)).numbered(None), len(prompts)
            )
        else:
            _stream(answer(prompts[0]))
        return True

    def answers(self, predictor: Predictor, samples: Samples) -> Table:
        raise OnwardError("A language model answers with text. Leave out --raw.")


def generates(source: DataSource) -> bool:
    kinds = source.folder.config.get("architectures")
    return source.request.model.has_cache or any(
        word in str(kinds) for word in ("ForCausalLM", "LMHeadModel")
    )


def _language(source: DataSource) -> Language:
    return Language.stored(source.options) if source.options else Language.of(source.folder)


def _file(model: Module) -> ImportedModel:
    if not isinstance(model, ImportedModel):
        raise OnwardError("The task lm takes an .onnx file. Export this model first.")
    return model


def _vocabulary_weights(model: ImportedModel) -> list[Weight]:
    """The embedding and the head, which are the matrices with the longest side."""
    matrices = {
        w: max(w.holder.shape)
        for w in analysis_of(model).parameters
        if w.holder is not None and len(w.holder.shape) == 2
    }
    size = (analysis_of(model).outputs[0].shape or [None])[-1]
    return [
        w
        for w, side in matrices.items()
        if side == (size if isinstance(size, int) else max(matrices.values()))
    ]


def _stream(texts: Iterator[str]) -> None:
    shown = text = ""
    for text in texts:
        # A character may span several tokens.
        if sys.stdout.isatty() and text.startswith(shown) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            print(printable(text[len(shown) :]), end="", flush=True)
            shown = text
    print(printable(text[len(shown) :]) if sys.stdout.isatty() else text)
