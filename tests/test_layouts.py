"""However a model stores its tensors, it reads the same, and it is written in the layout asked for."""

import copy
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from support.graphs import case, matrix, normal, scopes
from support.judge import STEPS, Batch, assert_close, recipe, run, tensor_bytes

SOURCE = case(
    """w1 = Constant() h = MatMul(x, w1) v = Cast<to=1>(halves) g = MatMul(h, v) e = Gather(g, ids)
    u = Cast<to=1>(bytes) d = Cast<to=1>(doubles) s = Sum(e, u, d, b) r = Reshape(s, shape)
    y = If<then_branch=yes () => (float[300,4200] t) <float[64,4200] wide> { t = MatMul(r, wide) },
    else_branch=no () => (float[300,4200] o) { o = Expand(zero, size) }>(flag)""",
    "(M x, bool flag) => (float[300,4200] y)",
    flag=True,
    halves=matrix(64, 64).astype(np.float16),
    ids=np.arange(300) % 8 - 4,
    bytes=normal(300, 64, scale=3).astype(np.int8),
    doubles=normal(300, 64).astype(np.float64),
    shape=[-1, 64],
    size=[300, 4200],
    zero=0.0,
    wide=matrix(64, 4200),
)
EXTERNAL = {"save_as_external_data": True, "convert_attribute": True}


def tensors(model):
    for scope in scopes(model.graph):
        yield from scope.initializer
        yield from (a.t for node in scope.node for a in node.attribute if a.HasField("t"))


def with_typed_fields(model):
    model = copy.deepcopy(model)
    for tensor in tensors(model):
        typed = helper.make_tensor("", tensor.data_type, tensor.dims, numpy_helper.to_array(tensor))
        typed.ClearField("name")
        tensor.ClearField("raw_data")
        tensor.ClearField("dims")
        tensor.MergeFrom(typed)
        assert not tensor.raw_data
    return model


def test_every_layout_gives_the_same_bytes(project):
    project.save(SOURCE.model, "single/m.onnx")
    project.save(with_typed_fields(SOURCE.model), "typed/m.onnx")
    project.save(SOURCE.model, "one_file/m.onnx", location="m.data", **EXTERNAL)
    project.save(SOURCE.model, "even_small/m.onnx", location="m.data", size_threshold=0, **EXTERNAL)
    scattered = project.save(SOURCE.model, "scattered/m.onnx", all_tensors_to_one_file=False, **EXTERNAL)
    assert len(list(scattered.parent.iterdir())) == 7

    project.save(SOURCE.model, "blobs/m.onnx", location="m.data", **EXTERNAL)
    (project.folder / "snapshot").mkdir()
    for name, blob in [("m.onnx", "a1"), ("m.data", "b2")]:
        (project.folder / "blobs" / name).rename(project.folder / "blobs" / blob)
        (project.folder / "snapshot" / name).symlink_to(f"../blobs/{blob}")

    # In a subfolder, backwards, unaligned, with gaps and without lengths.
    loose, data = copy.deepcopy(SOURCE.model), b""
    for tensor in reversed(list(tensors(loose))):
        data += b"gap"
        onnx.external_data_helper.set_external_data(tensor, "sub/data", offset=len(data))
        data += tensor.raw_data
        tensor.ClearField("raw_data")
    project.write("loose/sub/data", "").write_bytes(data + b"tail")
    project.write("loose/m.onnx", "").write_bytes(loose.SerializeToString())

    layouts = ["single", "typed", "one_file", "even_small", "scattered", "snapshot", "loose"]
    steps = {"copy": {"op": "copy"}} | {name: STEPS[name] for name in ["q4", "fp16", "int8", "weights"]}
    project.recipe(recipe({name: f"{name}/m.onnx" for name in layouts}, steps))
    project.build()
    for step in steps:
        files = {name: (project.out / f"{name}.{step}.onnx").read_bytes() for name in layouts}
        different = [name for name in layouts if files[name] != files["single"]]
        assert not different, step
    assert onnx.load(project.out / "single.copy.onnx") == SOURCE.model


@pytest.mark.parametrize(
    ("keys", "data_files"),
    [
        ({}, []),
        ({"external_data": False}, []),
        ({"external_data": "auto", "chunk_size": 1000}, []),
        ({"external_data": True}, ["m.onnx_data"]),
        ({"external_data": True, "data_file": "weights/{model}.bin"}, ["weights/m.bin"]),
        ({"external_data": True, "chunk_size": "100 kB"}, ["m.onnx_data", *(f"m.onnx_data_{n}" for n in (1, 2, 3))]),
    ],
)
def test_written_layouts_load_everywhere(tmp_path, keys, data_files):
    batch = Batch(tmp_path, {"m": SOURCE}, {"copy": {"op": "copy", "output": "onnx/m.onnx", **keys}})
    folder = batch.project.out / "onnx"
    written = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    assert written == ["m.onnx", *data_files]
    onnx.checker.check_model(folder / "m.onnx", full_check=True)
    assert tensor_bytes(onnx.load(folder / "m.onnx")) == tensor_bytes(SOURCE.model)
    assert_close(run(SOURCE.model, SOURCE.feeds), run(folder / "m.onnx", SOURCE.feeds), 0)

    places = [
        {e.key: e.value for e in t.external_data}
        for t in tensors(onnx.load(folder / "m.onnx", load_external_data=False))
    ]
    for name in data_files:
        inside = [(int(place["offset"]), int(place["length"])) for place in places if place.get("location") == name]
        assert all(offset % 65536 == 0 for offset, length in inside if length > 2**20)
        assert (folder / name).stat().st_size == max(map(sum, inside))
        assert "chunk_size" not in keys or len(inside) == 1 or (folder / name).stat().st_size <= 100_000
    assert not data_files or (folder / "m.onnx").stat().st_size < 5000


def test_typed_fields_of_every_element_type_become_raw_bytes(tmp_path):
    arrays = {}
    # Strings have no raw form, and 6-bit floats are read only in that form.
    for element in helper.get_all_tensor_dtypes() - {
        TensorProto.STRING,
        TensorProto.FLOAT6E2M3,
        TensorProto.FLOAT6E3M2,
    }:
        dtype = helper.tensor_dtype_to_np_dtype(element)
        for size in (0, 1, 7, 9001):
            values = normal(size, scale=3)
            values = np.abs(values) if "uint" in dtype.name or "e8m0" in dtype.name else values
            arrays[f"{dtype.name}_{size}"] = values.astype(dtype)
    graph = helper.make_graph(
        [], "all", [], [], [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    )
    raw = helper.make_model(graph)
    batch = Batch(tmp_path, {"raw": raw, "typed": with_typed_fields(raw)}, {"copy": {"op": "copy"}})
    for name in ("raw", "typed"):
        pairs = zip(graph.initializer, batch.load(name, "copy").graph.initializer, strict=True)
        different = [expected.name for expected, actual in pairs if actual != expected]
        assert not different


def fill(message, rng, depth):
    """Sets a random share of the schema's fields, but for those that would make the graph meaningless."""
    if isinstance(message, TensorProto):
        array = normal(rng.choice([0, 1, 5, 300, 5000])).astype(rng.choice([np.float32, np.int64, np.bool_]))
        message.CopyFrom(numpy_helper.from_array(array, f"t{rng.getrandbits(60)}"))
        message.doc_string = "a tensor"
        message.metadata_props.add(key="k", value="v")
        return
    message.SetInParent()
    if isinstance(message, onnx.SparseTensorProto):
        fill(message.values, rng, 0)
    for field in message.DESCRIPTOR.fields:
        if field.name in ("input", "output") or rng.random() < 0.4 or (field.message_type and not depth):
            continue
        for _ in range(rng.randint(1, 2) if field.is_repeated else 1):
            if field.message_type:
                child = getattr(message, field.name)
                fill(child.add() if field.is_repeated else child, rng, depth - 1)
                continue
            value = {
                field.CPPTYPE_STRING: rng.randbytes(3) if field.type == field.TYPE_BYTES else f"é{rng.getrandbits(60)}",
                field.CPPTYPE_FLOAT: rng.choice([0.0, -1.5, 1e-40]),
                field.CPPTYPE_ENUM: 1,
                field.CPPTYPE_INT64: rng.choice([0, -1, 2**40]),
            }.get(field.cpp_type, rng.randint(0, 9))
            if field.is_repeated:
                getattr(message, field.name).append(value)
            else:
                setattr(message, field.name, value)


def test_copy_preserves_every_field(tmp_path):
    models = {}
    for seed in range(40):
        model, rng = onnx.ModelProto(), random.Random(seed)
        fill(model, rng, depth=6)
        fill(model.graph, rng, depth=3)
        model.opset_import.add(domain="", version=17)
        models[f"seed{seed}"] = model
    batch = Batch(tmp_path, models, {"copy": {"op": "copy"}})
    different = [name for name, model in models.items() if batch.load(name, "copy") != model]
    assert not different


def test_conversions_keep_the_annotations(tmp_path):
    source = case("[layer] h = MatMul(x, w) [act] y = Relu(h)", ir=10)

    def annotated(model):
        graph = model.graph
        return [model, graph, graph.input[0], graph.output[0], next(n for n in graph.node if n.name == "act")]

    for index, part in enumerate(annotated(source.model)):
        part.doc_string = f"part {index}"
        part.metadata_props.add(key="index", value=str(index))
    batch = Batch(tmp_path, {"m": source}, STEPS)
    for step in STEPS:
        for before, after in zip(annotated(source.model), annotated(batch.load("m", step)), strict=True):
            assert (after.doc_string, after.metadata_props) == (before.doc_string, before.metadata_props), step


@pytest.mark.parametrize(
    "find",
    [
        lambda model: model,
        lambda model: model.graph,
        lambda model: model.graph.node[0].attribute[0].t,
        lambda model: model.graph.node[-1].attribute[0].g.node[0],
        lambda model: model.graph.input[0].type.tensor_type.shape.dim[0],
    ],
)
# Fields 99, 2000 and 2001, the last two of which qbuild uses in its cache.
@pytest.mark.parametrize("field", [b"\x98\x06\x01", b"\x82\x7d\x00", b"\x8a\x7d\x00"])
def test_an_unknown_field_is_refused_and_not_dropped(project, find, field):
    model = copy.deepcopy(SOURCE.model)
    find(model).MergeFromString(field)
    project.save(model)
    project.recipe(recipe({"m": "model.onnx"}, {"copy": {"op": "copy"}}))
    assert "unknown field" in project.run("recipe.toml", status=1).stderr
    assert not (project.out / "m.copy.onnx").exists()
