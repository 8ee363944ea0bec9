"""A Hugging Face or onnxruntime-genai folder: which file is the model, and what lies beside it."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onward.data.readers.files import errors_about, listed, opened
from onward.data.text import decode_text
from onward.errors import DataError, ModelError, warn
from onward.frontend.imported.files.reading import MODEL_FILE

CONFIG, GENAI_CONFIG, PREPROCESSOR_CONFIG = "config.json", "genai_config.json", "preprocessor_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_FILES = (
    *(TOKENIZER, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "chat_template.json"),
)
# Any program may have a config.json. A model's has one of these keys.
_CONFIG_KEYS = {"model_type", "architectures", "pretrained_cfg", "id2label"}

Files = dict[str, bytes]  # by their paths in a folder


@dataclass(frozen=True)
class ModelFolder:
    """The files around `model`. A model that is no file has none."""

    model: Path | None = None

    def find(self, name: str) -> Path | None:
        """A Hugging Face repository keeps its ONNX files in a folder `onnx`, below its configuration."""
        if self.model is None:
            return None
        folder = self.model.absolute().parent
        folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
        return next((each / name for each in folders if (each / name).is_file()), None)

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if (path := self.find(name)) is None:
            return {}
        with errors_about(path), opened(path) as file:
            content = file.read()
        try:
            found = json.loads(decode_text(content, str(path)))
        except (RecursionError, ValueError) as error:
            raise DataError(f"{path} is not JSON ({error}). Correct it or fetch it again.") from None
        if not isinstance(found, dict):
            raise DataError(f"{path} is not a JSON object. Correct it or fetch it again.")
        return found

    @cached_property
    def config(self) -> dict[str, Any]:
        """The model's config.json. Most jobs can do without it."""
        try:
            config = self.json(CONFIG)
        except DataError as error:
            warn(f"{error} It is left out.")
            return {}
        return config if config.keys() & _CONFIG_KEYS else {}

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The names of the head's outputs, unless they are the placeholders that transformers makes up."""
        named = self.config.get("id2label")
        if not isinstance(named, dict) or named.keys() != set(map(str, range(len(named)))):
            return None
        labels = tuple(str(named[str(index)]) for index in range(len(named)))
        return None if all(label == f"LABEL_{i}" for i, label in enumerate(labels)) else labels

    def copies(self, names: Iterable[str]) -> Files:
        """The content of those of the files that exist."""
        paths = {name: path for name in names if (path := self.find(name))}
        try:
            return {name: path.read_bytes() for name, path in paths.items()}
        except OSError as error:
            raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from None

    def companions(self, labels: Sequence[str] | None) -> Files:
        """What other programs need beside the trained model. `labels` names a head whose meaning is new."""
        files = self.copies([*TOKENIZER_FILES, PREPROCESSOR_CONFIG, "generation_config.json"])
        if self.config:
            files[CONFIG] = _dumped(self.config if labels is None else _relabelled(self.config, labels))
        if genai := self.json(GENAI_CONFIG):
            if _genai_file(genai):
                genai["model"]["decoder"]["filename"] = MODEL_FILE
            files[GENAI_CONFIG] = _dumped(genai)
        return files


def model_in(folder: Path) -> Path:
    """The file that genai_config.json names, or model.onnx, onnx/model.onnx, or the only .onnx file."""
    if named := _genai_file(ModelFolder(folder / MODEL_FILE).json(GENAI_CONFIG)):
        if Path(named).name != named or not (folder / named).is_file():
            raise ModelError(f"{folder / GENAI_CONFIG} names the model {named!r}, and the folder has none.")
        return folder / named
    found = [path for pattern in ("*.onnx", "onnx/*.onnx") for path in sorted(folder.glob(pattern))]
    if usual := [path for path in found if path.name == MODEL_FILE]:
        return usual[0]
    if len(found) == 1:
        return found[0]
    if found:
        names = listed([path.relative_to(folder).as_posix() for path in found])
        raise ModelError(f"{folder} holds several models ({names}). Give the path of one.")
    if any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        raise ModelError(
            f"{folder} holds weights but no .onnx file. Export one with `optimum-cli export onnx`, or for a "
            "language model with `python -m onnxruntime_genai.models.builder`."
        )
    raise ModelError(f"{folder} is a folder with no .onnx file in it or in its onnx/. Check the path.")


def _genai_file(config: dict[str, Any]) -> str | None:
    try:
        return str(config["model"]["decoder"]["filename"])
    except (LookupError, TypeError):
        return None


def _relabelled(config: dict[str, Any], labels: Sequence[str]) -> dict[str, Any]:
    """The second group of keys is timm's. Without labels, the model no longer ends in a known head."""
    keys = {"id2label": dict(enumerate(labels)), "label2id": {label: i for i, label in enumerate(labels)}}
    counts = dict.fromkeys(("num_labels", "_num_labels", "num_classes"), len(labels))
    known = {**counts, "label_names": list(labels)}
    stale = {*keys, *known, "problem_type", "label_descriptions"}
    kept = {key: value for key, value in config.items() if key not in stale}
    return kept | keys | {key: known[key] for key in known if key in config} if labels else kept


def _dumped(config: dict[str, Any]) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()
