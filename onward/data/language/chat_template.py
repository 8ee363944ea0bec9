"""A model's chat template. It is code from a stranger, so it runs in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from onward.errors import DataError

Message = Mapping[str, Any]
_MARKS = re.compile(r"\{%(-?)\s*(end)?generation\s*(-?)%\}")  # of transformers, around the assistant's part


@dataclass(frozen=True)
class ChatTemplate:
    """`tokens` has the special tokens that it may name, such as `eos_token`."""

    source: str
    tokens: Mapping[str, str]

    def render(self, messages: Sequence[Message], *, asks: bool = False, tools: Any = None) -> str:
        """With `asks`, it ends where the assistant's answer begins."""
        try:
            return str(
                self._compiled.render(
                    messages=messages, add_generation_prompt=asks, tools=tools, **self.tokens
                )
            )
        except Exception as error:  # a template may raise anything
            raise DataError(f"The chat template fails ({type(error).__name__}: {error}).") from None

    @cached_property
    def _compiled(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        return sandbox.from_string(
            _MARKS.sub(lambda m: f"{{%{m[1]} {'endif' if m[2] else 'if true'} {m[3]}%}}", self.source)
        )
