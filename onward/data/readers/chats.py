"""Chats, prompts with their completions, and plain text, as rows of tokens for a language model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.dataset import Dataset, describe_text
from onward.data.language.chat_template import ChatTemplate, Message
from onward.data.language.packing import COUNTED, NO_TOKEN, common_prefix
from onward.data.readers.files import JSON_SUFFIXES, errors_about
from onward.data.readers.spool import Spool
from onward.data.readers.tables.json_lines import json_objects
from onward.data.readers.tables.table import CHUNK_CHARACTERS, no_rows
from onward.data.request import Request
from onward.data.samples import LazyRows, Samples
from onward.data.text import TextFile
from onward.data.tokenizer import IDS, Tokenizer
from onward.errors import DataError, warn
from onward.ir import Array

Row = tuple[list[int], Array]  # the ids, and whether the loss counts each
_FORMS = 'Write each row with "messages", with "prompt" and "completion", or with "text".'
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


@dataclass(frozen=True)
class Writer:
    """Turns what the user gave into tokens. `end` is the id that ends a text, if the model has one."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    end: int | None

    def prompt(self, row: dict[str, Any]) -> list[int]:
        """What the model goes on from. An answer that the row has already is left out."""
        if (messages := self._messages(row)) is None:
            return self._plain(_text(row, "prompt" if "prompt" in row else "text"))
        asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        return self._rendered(asked, row, asks=True)

    def rows(self, row: dict[str, Any]) -> Iterator[Row]:
        ending = [] if self.end is None else [self.end]
        if (messages := self._messages(row)) is not None:
            yield from self._turns(messages, row)
        elif "prompt" in row:
            prompt = _text(row, "prompt")
            ids = self._plain(prompt + _text(row, "completion")) + ending
            yield ids, np.arange(len(ids)) >= common_prefix(self._plain(prompt), ids)
        else:
            ids = self._plain(_text(row, "text")) + ending
            yield ids, np.ones(len(ids), bool)

    def is_chat(self, row: dict[str, Any]) -> bool:
        return self._messages(row) is not None

    def _turns(self, messages: Sequence[Message], row: dict[str, Any]) -> Iterator[Row]:
        """One row for the chat. An earlier answer that the template rewrites gets a row of its own."""
        ends = [n + 1 for n, message in enumerate(messages) if n and message["role"] == "assistant"]
        if not ends:
            raise DataError(
                "It has no answer to learn. Add a completion, or a message of the role assistant."
            )
        whole = self._rendered(messages[: ends[-1]], row)
        counted = np.zeros(len(whole), bool)
        for end in ends:
            ids = whole if end == ends[-1] else self._rendered(messages[:end], row)
            own = np.arange(len(ids)) >= common_prefix(
                self._rendered(messages[: end - 1], row, asks=True), ids
            )
            if whole[: len(ids)] == ids:
                counted[: len(ids)] |= own
            else:
                yield ids, own
        yield whole, counted

    def _messages(self, row: dict[str, Any]) -> list[Message] | None:
        given = row.get("messages", row.get("conversations"))
        if given is None and "prompt" in row and (self.template or isinstance(row["prompt"], list)):
            sides = (("user", row["prompt"]), ("assistant", row.get("completion", [])))
            given = [
                m
                for role, side in sides
                for m in (side if isinstance(side, list) else [{"role": role, "content": side}])
            ]
        if given is None:
            return None
        if not (isinstance(given, list) and given and all(isinstance(message, dict) for message in given)):
            raise DataError('Its messages are not a list of {"role": ..., "content": ...}.')
        return [_message(message, number) for number, message in enumerate(given, 1)]

    def _rendered(self, messages: Sequence[Message], row: dict[str, Any], *, asks: bool = False) -> list[int]:
        if self.template is None:
            raise DataError(
                "The model's folder has no chat template. Add one, or give prompts and completions."
            )
        return self._pieces(self.template.render(messages, asks=asks, tools=row.get("tools")))

    def _plain(self, text: str) -> list[int]:
        return self.tokenizer.frame[0] + self._pieces(text)

    def _pieces(self, text: str) -> list[int]:
        # A text that was cut inside an emoji holds a lone surrogate.
        return self.tokenizer.pieces([text.encode(errors="replace").decode()])[0]


def _message(given: dict[str, Any], number: int) -> Message:
    """ShareGPT's files say "from" and "value", and OpenAI's may have a list of parts."""
    role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not (isinstance(content, str) or given.get("tool_calls")):
        raise DataError(f'Its message {number} needs a "role" and a "content", both as text.')
    role = role.strip().lower()
    return given | {"role": _ROLES.get(role, role), "content": content or ""}


def _text(row: dict[str, Any], key: str) -> str:
    if not isinstance(text := row.get(key), str):
        raise DataError(f"It has no text called {key!r}. {_FORMS}")
    return text


def load_chats(path: Path, request: Request, writer: Writer) -> Dataset:
    """A row holds `NO_TOKEN` after its end."""
    limit, tokens, lengths = writer.tokenizer.length, Spool(), []
    cut = dropped = 0
    is_chat = False
    with errors_about(path):
        text = TextFile(path, request.encoding)
        for place, row in islice(
            json_objects(text) if path.suffix.lower() in JSON_SUFFIXES else _whole(text), request.limit
        ):
            with errors_about(place):
                is_chat, made = is_chat or writer.is_chat(row), list(writer.rows(row))
            # A text file goes on in the next row, which starts at the last token of this one.
            starts = (
                (0,) if path.suffix.lower() in JSON_SUFFIXES else range(0, len(made[0][0]), max(limit - 1, 1))
            )
            for ids, counted in (
                (i[start:][: limit + 1], c[start:][:limit]) for i, c in made for start in starts
            ):
                cut += len(ids) > limit and len(starts) == 1
                if not counted[1:].any():
                    dropped += len(starts) == 1
                    continue
                lengths.append(int(np.flatnonzero(counted)[-1]) + 1)
                tokens.append(np.column_stack([ids[: lengths[-1]], counted[: lengths[-1]]]).astype(np.int32))
        if not lengths:
            raise (
                DataError(f"No row has an answer within {limit:,} tokens. Raise --max-length.")
                if cut
                else no_rows()
            )
    if cut or dropped:
        left_out = f", and {dropped:,} with nothing left to learn were left out" if dropped else ""
        warn(f"{path}: {cut:,} rows were cut at {limit:,} tokens{left_out}. See --max-length.")
    rows = _padded(tokens.finish(), np.array(lengths[: request.limit]))
    return Dataset(path.stem, rows, None, replace(describe_text(writer.tokenizer), is_chat=is_chat))


def _whole(text: TextFile) -> Iterator[tuple[str, dict[str, Any]]]:
    return (
        (f"Part {number}", {"text": block}) for number, block in enumerate(text.blocks(CHUNK_CHARACTERS), 1)
    )


def _padded(tokens: Array, lengths: Array) -> Samples:
    starts, places = np.cumsum(lengths) - lengths, np.arange(lengths.max())

    def column(number: int, filler: int) -> LazyRows:
        def read(rows: Array) -> Array:
            inside = places < lengths[rows, None]
            return np.where(inside, tokens[(starts[rows, None] + places) * inside, number], filler).astype(
                np.int64
            )

        return LazyRows(len(lengths), read)

    return Samples({IDS: column(0, NO_TOKEN), COUNTED: column(1, 0)})
