"""Turns texts into rows of token ids, with a Hugging Face tokenizer.json or a `Vocabulary`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.readers.files import errors_about, opened
from onward.data.readers.limits import MAX_TOKENIZER_BYTES
from onward.data.readers.spool import Spool
from onward.data.samples import UNNAMED_INPUT, LazyRows
from onward.data.text import decode_text
from onward.data.vocabulary import Vocabulary, check_length
from onward.errors import DataError
from onward.ir import Array

IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"
DEFAULT_LENGTH = 128
_PADDING_TOKENS = ("[PAD]", "<pad>", "<|endoftext|>", "</s>")
_TOKENS_AT_ONCE = 1 << 18

Text = str | tuple[str, ...]  # several columns of one row


@dataclass(frozen=True)
class Tokenizer:
    """``definition`` is the content of a tokenizer.json. Texts are cut or padded to ``length`` tokens."""

    definition: str = field(repr=False)
    length: int = DEFAULT_LENGTH

    def __post_init__(self) -> None:
        check_length(self.length)

    @classmethod
    def read(cls, path: Path, length: int) -> "Tokenizer":
        path = path / "tokenizer.json" if path.is_dir() else path
        with errors_about(path), opened(path) as file:
            if path.stat().st_size > MAX_TOKENIZER_BYTES:
                raise DataError(f"It is over the limit of {MAX_TOKENIZER_BYTES >> 20} MiB. Check the path.")
            content = file.read()
        try:
            definition = json.dumps(json.loads(decode_text(content, str(path))), separators=(",", ":"))
        except (RecursionError, ValueError) as error:
            raise DataError(f"{path} is not JSON ({error}). Give the model's tokenizer.json.") from error
        with errors_about(path):
            tokenizer = cls(definition, length)
            tokenizer.inputs([""])  # A bad definition shows only when it is used.
        return tokenizer

    def inputs(self, texts: Sequence[Text]) -> dict[str, Array]:
        try:
            rows = self._encode(texts)
            parts = [[r.ids for r in rows], [r.attention_mask for r in rows], [r.type_ids for r in rows]]
            arrays = [np.array(part, np.int64).reshape(len(texts), self.length) for part in parts]
        except ImportError as error:
            raise DataError("A tokenizer.json needs an extra: pip install 'onward[text]'") from error
        except Exception as error:  # the library's errors share no base class
            raise DataError(
                f"The tokenizer cannot make rows of {self.length} tokens ({error}). "
                "Give the model's tokenizer.json, and check --max-length."
            ) from error
        return dict(zip((IDS, MASK, TYPES), arrays, strict=True))

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, with nothing added or cut."""
        return [row.ids for row in self._plain.encode_batch(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._plain.decode(list(ids)))

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special ids before and after a text, such as [CLS] and [SEP]."""
        ids, (own,) = self._plain.encode_batch(["a"])[0].ids, self.pieces(["a"])
        start = next(n for n in range(len(ids) + 1) if ids[n : n + len(own)] == own)
        return ids[:start], ids[start + len(own) :]

    @cached_property
    def _plain(self) -> Any:
        return _opened(json.loads(self.definition) | {"padding": None, "truncation": None})

    @cached_property
    def _encode(self) -> Any:
        # Truncation and padding are set in the definition, since the library's methods differ by version.
        definition = json.loads(self.definition)
        added = {token["content"]: token["id"] for token in definition.get("added_tokens") or ()}
        token = next((token for token in _PADDING_TOKENS if token in added), _PADDING_TOKENS[0])
        usual = {"direction": "Right", "pad_id": added.get(token, 0), "pad_type_id": 0, "pad_token": token}
        fixed = {"strategy": {"Fixed": self.length}, "pad_to_multiple_of": None}
        definition["padding"] = (definition.get("padding") or usual) | fixed
        cut = {"max_length": self.length, "strategy": "LongestFirst", "stride": 0}
        definition["truncation"] = (definition.get("truncation") or {"direction": "Right"}) | cut
        return _opened(definition).encode_batch


def _opened(definition: dict[str, Any]) -> Any:
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


Encoder = Vocabulary | Tokenizer


class TokenRows:
    """Encodes texts a few at a time. Ids are stored as int32, and widened to int64 for each batch."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._spools: dict[str, Spool] = defaultdict(Spool)

    def add(self, texts: Iterable[Text]) -> "TokenRows":
        encoder, remaining = self._encoder, iter(texts)
        while some := list(islice(remaining, _TOKENS_AT_ONCE // encoder.length)):
            if isinstance(encoder, Tokenizer):
                inputs = encoder.inputs(some)
            else:
                inputs = {UNNAMED_INPUT: encoder.encode(list(map(joined, some)))}
            for name, rows in inputs.items():
                self._spools[name].append(rows.astype(np.int8 if name in (MASK, TYPES) else np.int32))
        return self

    def finish(self) -> dict[str, LazyRows]:
        return {
            name: LazyRows.of(spool.finish(), lambda rows: rows.astype(np.int64))
            for name, spool in self._spools.items()
        }


def joined(text: Text) -> str:
    return text if isinstance(text, str) else " ".join(text)
