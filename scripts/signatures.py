"""Prints src/onnx/signatures.txt: the type rules of every operator that onnx and ONNX Runtime define."""

from collections.abc import Iterator
from typing import Any

import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

DOMAINS = {"": "ai.onnx", "ai.onnx.ml": "ai.onnx.ml", "com.microsoft": "com.microsoft"}


def slot(parameter: Any, allowed: dict[str, list[str]]) -> str:
    """The rule of one input or output. `allowed` has the types that each type variable may take."""
    # The schemas of onnx and of ONNX Runtime spell their fields differently.
    if hasattr(parameter, "type_str"):
        name = parameter.type_str
        is_homogeneous = parameter.is_homogeneous
    else:
        name = parameter.typeStr
        is_homogeneous = parameter.isHomogeneous
    if parameter.option.name != "Variadic":
        return type_rule(name, allowed)
    if not is_homogeneous:
        return "?..."
    return type_rule(name, allowed) + "..."


def type_rule(name: str, allowed: dict[str, list[str]]) -> str:
    types = allowed.get(name, [name])
    if len(types) > 1:
        return f"{name}'" if "tensor(float16)" in types else name
    if types[0].startswith("tensor("):
        return "=" + types[0].removeprefix("tensor(").removesuffix(")").upper()
    return "?"


def rule(schema: Any) -> str:
    allowed = {constraint.type_param_str: list(constraint.allowed_type_strs) for constraint in schema.type_constraints}
    inputs = [slot(parameter, allowed) for parameter in schema.inputs]
    outputs = [slot(parameter, allowed) for parameter in schema.outputs]
    return " ".join([*inputs, "->", *outputs])


def table() -> Iterator[str]:
    yield f"# Written by scripts/signatures.py from onnx {onnx.__version__} and ONNX Runtime {onnxruntime.__version__}."
    yield "# domain, operator, first opset, input types -> output types"
    yield "# T is a type variable, T' one that may be float16, =X a fixed type, ? anything; ... repeats."
    # Where both define an operator, onnx's schema comes later and wins.
    schemas = {}
    for schema in [*get_all_operator_schema(), *onnx.defs.get_all_schemas_with_history()]:
        if schema.domain in DOMAINS:
            schemas[DOMAINS[schema.domain], schema.name, schema.since_version] = schema
    latest_rules: dict[tuple[str, str], str] = {}
    for (domain, name, version), schema in sorted(schemas.items()):
        current = rule(schema)
        if current != latest_rules.get((domain, name)):
            yield f"{domain} {name} {version} {current}"
        latest_rules[domain, name] = current


if __name__ == "__main__":
    print("\n".join(table()))
