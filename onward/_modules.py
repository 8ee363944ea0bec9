"""Finds the modules that register rules, importers and lowerings, so that no list of them can go stale."""

import importlib
import pkgutil


def import_all(package: str) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
