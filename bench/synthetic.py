"""Writes a chain of MatMul and Relu nodes: synthetic.py MODEL LAYERS WIDTH [tied]

With `tied`, each weight but the first is an Identity of the one before.
"""

import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, save


def main(path: Path, layers: int, width: int, is_tied: bool) -> None:
    rng, data = np.random.default_rng(0), path.with_suffix(".data")
    nodes, weights = [], []
    with data.open("wb") as file:
        for layer in range(layers):
            if is_tied and layer > 0:
                nodes.append(helper.make_node("Identity", [f"w{layer - 1}"], [f"w{layer}"]))
            else:
                weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=[width, width])
                weight.data_location = TensorProto.EXTERNAL
                weight.external_data.add(key="location", value=data.name)
                weight.external_data.add(key="offset", value=str(file.tell()))
                file.write((rng.random((width, width), np.float32) - 0.5).tobytes())
                weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"y{layer}"], f"layer{layer}"))
            nodes.append(helper.make_node("Relu", [f"y{layer}"], [f"x{layer + 1}"]))
    first, last = (helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, [1, width]) for at in (0, layers))
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:] == ["tied"])
