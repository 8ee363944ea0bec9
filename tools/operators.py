"""Writes docs/operators.md from the registries of gradient rules and importers."""

import textwrap
from collections import defaultdict
from pathlib import Path

import onnx

from onward.ir.ops.collectives import SUM
from onward.ir.reading.function_bodies import has_body
from onward.ir.reading.reader import IMPORTERS
from onward.ir.schema import OPSET, OWN_DOMAIN, schema_of, split_domain
from onward.passes.autodiff import registry

COMMAND = "python -m tools.operators"
PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
TEMPLATE = Path(__file__).with_name("operators.template.md")
NEWEST = onnx.defs.onnx_opset_version()
FLOAT_TYPES = {"tensor(float)", "tensor(double)"}


def has_floats(schema: onnx.defs.OpSchema, formals: list[onnx.defs.OpSchema.FormalParameter]) -> bool:
    allowed = {rule.type_param_str: rule.allowed_type_strs for rule in schema.type_constraints}
    types = (name for formal in formals for name in allowed.get(formal.type_str, [formal.type_str]))
    return any(float_type in name for name in types for float_type in FLOAT_TYPES)


def group_of(op: str) -> str:
    schema = schema_of(op, NEWEST)
    assert schema is not None
    if op in registry.FLAT:
        return "flat"
    if op in registry.INPUT_RULES or op in registry.JOINT_RULES:
        return "ruled"
    is_readable = op in IMPORTERS or schema_of(op) is not None or has_body(op, NEWEST)
    if not is_readable:
        return "unread"
    if op in IMPORTERS and "Sequence" in op:
        return "rewritten"
    if not has_floats(schema, schema.inputs) or not has_floats(schema, schema.outputs):
        return "discrete"
    if op in registry.COMPOSITES or op in IMPORTERS:
        return "rewritten"
    return "by_body" if has_body(op, NEWEST) else "refused"


def listing(names: list[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)) or "None", 110)


def other_domains() -> str:
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    known = {*IMPORTERS, *registry.INPUT_RULES, *registry.JOINT_RULES, *registry.COMPOSITES, *registry.FLAT}
    by_domain = defaultdict(list)
    for domain, name in map(split_domain, known - standard):
        if domain not in (OWN_DOMAIN, split_domain(SUM)[0]):
            by_domain[domain].append(name)
    places = {
        domain: f"`{domain}`" if domain else "the default domain, but not standard" for domain in by_domain
    }
    return "\n\n".join(
        f"In {places[domain]}:\n\n{listing(by_domain[domain])}" for domain in sorted(by_domain)
    )


def page() -> str:
    groups: dict[str, list[str]] = defaultdict(list)
    for schema in onnx.defs.get_all_schemas():
        if not schema.domain:
            groups[group_of(schema.name)].append(schema.name)
    fields = defaultdict(lambda: "None", {group: listing(names) for group, names in groups.items()})
    fields.update(command=COMMAND, newest=str(NEWEST), opset=str(OPSET), other_domains=other_domains())
    return TEMPLATE.read_text().format_map(fields)


if __name__ == "__main__":
    PAGE.write_text(page())
