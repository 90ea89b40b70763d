"""Small models written in ONNX's text syntax, with their weights and feeds filled in.

`M` stands for `float[8,64]`. A name that nothing defines is an initializer: the array given under that name, or else
a random 64 x 64 matrix for `w`, `w1`, ... and a random vector for `b`, `b1`, .... It belongs to the subgraph that
declares it, as in `<float[64,64] w>`, and otherwise to the main graph. `w = Constant()` makes it a node instead.
"""

import re
import zlib
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

DOMAINS = {"com.microsoft": 1, "ai.onnx.ml": 3, "local": 1, "vendor": 1}


@dataclass
class Case:
    model: onnx.ModelProto
    feeds: dict
    # The ops that may leave a large weight of this model in float32.
    spared_by: tuple = ()


def normal(*shape, scale=1.0, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def matrix(*shape, seed=0):
    """Keeps the variance of what it multiplies from the right."""
    return normal(*shape, scale=shape[-2] ** -0.5, seed=seed)


def as_array(value):
    """Python's floats become float32."""
    array = np.asarray(value)
    is_plain = not isinstance(value, np.ndarray | np.generic)
    return array.astype(np.float32) if is_plain and array.dtype == np.float64 else array


def scopes(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from scopes(attribute.g)


def nodes(model):
    return [node for scope in scopes(model.graph) for node in scope.node]


def op_types(model):
    return [node.op_type for node in nodes(model)]


def constants(model):
    """Initializers and the values of Constant nodes, by name."""
    found = {tensor.name: tensor for scope in scopes(model.graph) for tensor in scope.initializer}
    found |= {node.output[0]: node.attribute[0].t for node in nodes(model) if node.op_type == "Constant"}
    return {name: numpy_helper.to_array(tensor) for name, tensor in found.items() if tensor.data_type}


def case(body, io="(M x) => (M y)", *, opset=17, ir=8, functions=(), spared_by="", declare="", **arrays):
    """A keyword that names an input gives its feed. Other float inputs get random ones."""
    text = re.sub(r"\bM\b", "float[8,64]", f"main {io} {f'<{declare}>' if declare else ''} {{ {body} }}")
    graph = onnx.parser.parse_graph(text)

    def array(name):
        if name in arrays:
            return as_array(arrays[name])
        assert re.fullmatch(r"[wb]\d*", name), f"nothing defines {name}"
        seed = zlib.crc32(name.encode())
        return matrix(64, 64, seed=seed) if name[0] == "w" else normal(64, scale=0.2, seed=seed)

    everywhere = list(scopes(graph))
    defined = {""} | {name for scope in everywhere for node in scope.node for name in node.output}
    defined |= {value.name for scope in everywhere for value in [*scope.input, *scope.initializer]}
    for scope in everywhere:
        own = [value.name for value in scope.value_info if value.name not in defined]
        scope.initializer.extend(numpy_helper.from_array(array(name), name) for name in own)
        for node in scope.node:
            if node.op_type == "Constant" and not node.attribute:
                node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(array(node.output[0]))))
    defined |= {tensor.name for scope in everywhere for tensor in scope.initializer}
    read = [name for scope in everywhere for node in scope.node for name in node.input]
    for name in dict.fromkeys(read + [output.name for output in graph.output]):
        if name not in defined:
            graph.initializer.append(numpy_helper.from_array(array(name), name))

    feeds = {}
    for index, value in enumerate(graph.input):
        tensor = value.type.tensor_type
        if value.name in arrays:
            feeds[value.name] = as_array(arrays[value.name])
        else:
            values = normal(*(dim.dim_value for dim in tensor.shape.dim), seed=index + 1)
            feeds[value.name] = values.astype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))

    imports = {"": opset} | {name: version for name, version in DOMAINS.items() if f"{name}." in body}
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*item) for item in imports.items()])
    model.ir_version = ir
    header = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    model.functions.extend(onnx.parser.parse_function(f"{header} {function}") for function in functions)
    if ir < 4:
        list_initializers(model)
    return Case(model, feeds, tuple(spared_by.split()))


def list_initializers(model):
    tensors = model.graph.initializer
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors)


def with_dotted_names(model):
    """A past is named like `past_key_values.0.key`, which the text format cannot spell."""
    for value in [*model.graph.input, *model.graph.output]:
        value.name = value.name.replace("_0_", ".0.")
    for node in model.graph.node:
        for side in (node.input, node.output):
            side[:] = [name.replace("_0_", ".0.") for name in side]
    return model
