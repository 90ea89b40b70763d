"""Prints src/onnx/signatures.txt: the type rules of every operator that onnx and ONNX Runtime define."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

DOMAINS = {"": "ai.onnx", "ai.onnx.ml": "ai.onnx.ml", "com.microsoft": "com.microsoft"}


def slots(parameters: Sequence[Any], allowed: dict[str, list[str]]) -> Iterator[str]:
    for parameter in parameters:
        from_onnx = hasattr(parameter, "type_str")
        name = parameter.type_str if from_onnx else parameter.typeStr
        homogeneous = parameter.is_homogeneous if from_onnx else parameter.isHomogeneous
        types = allowed.get(name, [name])
        if parameter.option.name == "Variadic" and not homogeneous:
            slot = "?"
        elif len(types) > 1:
            slot = name + ("'" if "tensor(float16)" in types else "")
        else:
            slot = f"={types[0][7:-1].upper()}" if types[0].startswith("tensor(") else "?"
        yield slot + ("..." if parameter.option.name == "Variadic" else "")


def rule(schema: Any) -> str:
    allowed = {constraint.type_param_str: list(constraint.allowed_type_strs) for constraint in schema.type_constraints}
    return " ".join([*slots(schema.inputs, allowed), "->", *slots(schema.outputs, allowed)])


def table() -> Iterator[str]:
    yield f"# Written by scripts/signatures.py from onnx {onnx.__version__} and ONNX Runtime {onnxruntime.__version__}."
    yield "# domain, operator, first opset, input types -> output types"
    yield "# T is a type variable, T' one that may be float16, =X a fixed type, ? anything; ... repeats."
    everything = [*get_all_operator_schema(), *onnx.defs.get_all_schemas_with_history()]
    schemas = {(DOMAINS[s.domain], s.name, s.since_version): s for s in everything if s.domain in DOMAINS}
    previous = None
    for (domain, name, version), schema in sorted(schemas.items()):
        if (current := (domain, name, rule(schema))) != previous:
            yield f"{domain} {name} {version} {current[2]}"
        previous = current


if __name__ == "__main__":
    print("\n".join(table()))
