"""The changes that are made to a model before it is trained or exported."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onward.errors import OnwardError
from onward.frontend.imported.model import ImportedModel, new_head_of
from onward.frontend.nn.module import Module
from onward.frontend.weights import load_weights


@dataclass(frozen=True, kw_only=True)
class Tuning:
    cut: Sequence[str] | None = None
    classes: int | None = None
    tie: Sequence[str] | None = None
    untie: Sequence[str] | None = None
    untie_merged: bool = False
    weights: Path | None = None
    freeze: Sequence[str] | None = None
    train_only: Sequence[str] | None = None
    unfreeze: Sequence[str] | None = None
    lora: int | None = None
    lora_alpha: float | None = None

    def apply(self, model: Module) -> Module:
        """In the order of the fields. A new head always trains."""
        if self.lora_alpha is not None and self.lora is None:
            raise OnwardError("--lora-alpha needs --lora, the rank.")
        imported = model if isinstance(model, ImportedModel) else None
        if imported:
            self._restructure(imported)
        elif self.lora or self.tie or self.untie or self.untie_merged:
            raise OnwardError("--lora, --tie and --untie change an .onnx file. Export this model first.")
        if self.weights:
            load_weights(model, self.weights)
        if self.train_only:
            model.freeze()
        for pattern in self.train_only or ():
            model.unfreeze(pattern)
        for pattern in self.freeze or ():
            model.freeze(pattern)
        for pattern in (*(self.unfreeze or ()), *(new_head_of(imported) if imported else ())):
            model.unfreeze(pattern)
        if imported and self.lora:
            imported.add_lora(self.lora, alpha=self.lora_alpha)
        return model

    def refuse_cut(self, source: str) -> None:
        if self.cut:
            raise OnwardError(
                f"--cut names a tensor of an .onnx file, and {source} is none. Export it first."
            )

    def _restructure(self, model: ImportedModel) -> None:
        if self.classes:
            model.new_head(self.classes)
        if self.untie_merged:
            model.untie()
        for pattern in self.untie or ():
            model.untie(pattern)
        for pair in self.tie or ():
            copy, equals, name = pair.partition("=")
            if not equals:
                raise OnwardError(f"--tie takes COPY=WEIGHT, two names of parameters, not {pair!r}.")
            model.tie(name, copy)
