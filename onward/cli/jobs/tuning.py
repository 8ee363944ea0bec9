"""Applies the flags that change a model before it is trained or exported."""

from onward.cli.options import ModelOptions
from onward.errors import OnwardError
from onward.frontend.imported.model import ImportedModel, new_head_of
from onward.frontend.nn.module import Module
from onward.frontend.weights import load_weights


def tune(model: Module, options: ModelOptions) -> Module:
    """Changes the structure, loads weights, freezes, and then adds adapters. A new head always trains."""
    if options.lora_alpha is not None and options.lora is None:
        raise OnwardError("--lora-alpha needs --lora, the rank.")
    imported = model if isinstance(model, ImportedModel) else None
    if imported:
        _restructure(imported, options)
    elif options.lora or options.tie or options.untie or options.untie_merged:
        raise OnwardError("--lora, --tie and --untie change an .onnx file. Export this model first.")
    if options.weights:
        load_weights(model, options.weights)
    if options.train_only:
        model.freeze()
    for pattern in options.train_only or ():
        model.unfreeze(pattern)
    for pattern in options.freeze or ():
        model.freeze(pattern)
    for pattern in (*(options.unfreeze or ()), *(new_head_of(imported) if imported else ())):
        model.unfreeze(pattern)
    if imported and options.lora:
        imported.add_lora(options.lora, alpha=options.lora_alpha)
    return model


def _restructure(model: ImportedModel, options: ModelOptions) -> None:
    if options.classes:
        model.new_head(options.classes)
    if options.untie_merged:
        model.untie()
    for pattern in options.untie or ():
        model.untie(pattern)
    for pair in options.tie or ():
        copy, equals, name = pair.partition("=")
        if not equals:
            raise OnwardError(f"--tie takes COPY=WEIGHT, two names of parameters, not {pair!r}.")
        model.tie(name, copy)
