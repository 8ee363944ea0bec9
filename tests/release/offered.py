"""Lists what the installed Onward offers: public names, their arguments, and the commands' flags."""

import importlib
import inspect

import typer.main

MODULES = ["", ".nn", ".nn.functional", ".nn.init", ".optim", ".data", ".models", ".errors"]


def public_names():
    """For each name, its arguments as `arguments` gives them, or None if it is no function or class."""
    from onward.frontend.imported.model import ImportedModel

    found = {"onward.load()": ImportedModel}
    for path in MODULES:
        module = importlib.import_module(f"onward{path}")
        found |= {f"onward{path}.{name}": getattr(module, name) for name in module.__all__}
    for name, owner in list(found.items()):
        if inspect.isclass(owner) and not issubclass(owner, BaseException):
            found |= {f"{name}.{member}": getattr(owner, member) for member in dir(owner) if member[0] != "_"}
    del found["onward.load()"]
    return {name: arguments(item) for name, item in found.items()}


def arguments(item):
    """Each argument as `name`, `name=default`, `*name` or `**name`, with `*` ahead of the keyword-only."""
    if not callable(item) or (inspect.isclass(item) and issubclass(item, BaseException)):
        return None
    signature = inspect.signature(item)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    listed = [str(p).partition(" at 0x")[0] for p in bare]
    keyword_only = [place for place, p in enumerate(bare) if p.kind == p.KEYWORD_ONLY]
    return [*listed[: keyword_only[0]], "*", *listed[keyword_only[0] :]] if keyword_only else listed


def flags():
    """For each command, every spelling of its flags and arguments, and what each takes."""
    from onward.cli.app import app

    root = typer.main.get_command(app)
    return {
        name: {
            spelling: "nothing" if getattr(p, "is_flag", False) else "values" if p.multiple else "a value"
            for p in command.params
            for spelling in (*p.opts, *p.secondary_opts)
        }
        for name, command in {"": root, **root.commands}.items()
    }
