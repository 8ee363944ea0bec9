"""What a language model's folder says about its chats, its special tokens and its sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from onward.data.language.chat_template import ChatTemplate
from onward.data.readers.files import errors_about
from onward.data.request import Request
from onward.data.text import decode_text
from onward.data.tokenizer import Tokenizer
from onward.errors import DataError, ModelError
from onward.training.preparation.folder import GENAI_CONFIG, TOKENIZER, ModelFolder

if TYPE_CHECKING:
    from onward.data.readers.chats import Writer

_USUAL_LENGTH, _USUAL_CONTEXT = 2048, 1 << 16
_TEMPLATE = "chat_template.jinja"


@dataclass(frozen=True)
class Language:
    """A trained model stores it. `tokens` are the special ones by role, and `end_ids` stop an answer."""

    template: str | None
    tokens: Mapping[str, str]
    end_ids: list[int]
    context: int
    head_size: int

    @classmethod
    def of(cls, folder: ModelFolder) -> "Language":
        own = folder.json("special_tokens_map.json") | folder.json("tokenizer_config.json")
        try:
            genai = folder.json(GENAI_CONFIG).get("model", {})
            sizes = folder.config | genai | genai.get("decoder", {})
            ends = folder.json("generation_config.json").get("eos_token_id", sizes.get("eos_token_id"))
            named = {
                key: t.get("content") if isinstance(t, dict) else t
                for key, t in own.items()
                if key.endswith("_token")
            }
            context = (
                sizes.get("context_length")
                or sizes.get("max_position_embeddings")
                or sizes.get("n_positions")
            )
            heads = sizes.get("num_attention_heads") or sizes.get("n_head") or 1
            head_size = (
                sizes.get("head_size")
                or sizes.get("head_dim")
                or sizes.get("hidden_size", sizes.get("n_embd", 1)) // heads
            )
            fields = {
                "template": _template(folder, own),
                "tokens": {key: token for key, token in named.items() if isinstance(token, str)},
                "end_ids": ends if isinstance(ends, list) else [] if ends is None else [ends],
                "context": context or _USUAL_CONTEXT,
                "head_size": head_size,
            }
        except (AttributeError, LookupError, TypeError) as error:
            raise ModelError(
                f"The configuration beside {folder.model} is corrupt ({error!r}). Fetch it again."
            ) from None
        return cls.stored(fields)

    @classmethod
    def stored(cls, fields: Mapping[str, Any]) -> "Language":
        try:
            template, tokens = (
                fields["template"],
                {str(key): str(token) for key, token in fields["tokens"].items()},
            )
            ends, sizes = (
                list(map(int, fields["end_ids"])),
                (int(fields[key]) for key in ("context", "head_size")),
            )
            return cls(template and str(template), tokens, ends, *sizes)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(
                f"The language model's settings are corrupt ({error!r}). Fetch it again."
            ) from None

    def writer(self, request: Request, folder: ModelFolder) -> "Writer":
        from onward.data.readers.chats import Writer

        stored = request.like.tokenizer if request.like else None
        if (request.max_length or 0) > self.context:
            raise DataError(f"The model knows {self.context:,} positions at most. Lower --max-length.")
        length = request.max_length or (stored.length if stored else min(_USUAL_LENGTH, self.context))
        if stored and not request.tokenizer:
            tokenizer = replace(stored, length=length)
        elif isinstance(request.encoder, Tokenizer):
            tokenizer = replace(request.encoder, length=length)
        elif path := folder.find(TOKENIZER):
            tokenizer = Tokenizer.read(path, length)
        else:
            raise DataError(f"There is no {TOKENIZER} beside the model. Name one with --tokenizer.")
        named = tokenizer.pieces([self.tokens.get("eos_token", "")])[0]
        end = named[0] if len(named) == 1 else next(iter(self.end_ids), None)
        return Writer(tokenizer, ChatTemplate(self.template, self.tokens) if self.template else None, end)

    def ends(self, writer: "Writer") -> set[int]:
        return {*self.end_ids} if writer.end is None else {*self.end_ids, writer.end}

    def checked(self, writer: "Writer", row: dict[str, Any], place: str) -> list[int]:
        """The tokens of a prompt that leaves room for an answer."""
        with errors_about(place):
            if not 0 < len(ids := writer.prompt(row)) < self.context:
                raise DataError(f"It has {len(ids):,} tokens, and the model takes 1 to {self.context - 1:,}.")
        return ids


def projection_widths(folder: ModelFolder) -> list[int]:
    """Of q, k and v, which onnxruntime-genai joins. Empty where PyTorch's model has them joined too."""
    try:
        model = folder.json(GENAI_CONFIG)["model"]
        heads = [model["decoder"][f"num_{kind}_heads"] for kind in ("attention", "key_value", "key_value")]
        return (
            []
            if model["type"].startswith("phi3")
            else [count * model["decoder"]["head_size"] for count in heads]
        )
    except (AttributeError, LookupError, TypeError):
        return []


def _template(folder: ModelFolder, config: Mapping[str, Any]) -> str | None:
    if content := folder.copies([_TEMPLATE]).get(_TEMPLATE):
        return decode_text(content, _TEMPLATE)
    found = folder.json("chat_template.json").get("chat_template") or config.get("chat_template")
    if isinstance(found, list):  # several by name
        return str({each["name"]: each["template"] for each in found}["default"])
    return found
