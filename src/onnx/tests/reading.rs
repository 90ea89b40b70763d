//! Model files in each layout, and damaged ones.

use std::path::Path;

use anyhow::Result;
use prost::Message;

use crate::digest::Digest;
use crate::onnx::builder::{GraphBuilder, seeded_values};
use crate::onnx::proto::StringStringEntryProto;
use crate::onnx::proto::tensor_proto::DataLocation;
use crate::onnx::{
    DataType, Graph, ModelProto, PIECE_BYTES, SourceModel, TensorProto, data_locations,
    read_outline, stored_pieces,
};

/// Reads `bytes` as a model file that has `weights.bin` beside it, and returns the canonical model.
fn read_with_data(bytes: &[u8], data: &[u8]) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.onnx");
    fs_err::write(&path, bytes)?;
    fs_err::write(folder.path().join("weights.bin"), data)?;
    let mut find = |name: &str| Ok(folder.path().join(name));
    let source = SourceModel::read(&path, &mut find, &|bytes| Ok(Digest::of(bytes)))?;
    let mut digests = Vec::new();
    for extent in &source.extents {
        let file = [bytes, data][extent.file];
        digests.push(Digest::of(
            &file[extent.offset as usize..][..extent.length as usize],
        ));
    }
    source.with_digests(&digests)
}

fn error_of(bytes: &[u8], data: &[u8]) -> String {
    format!("{:#}", read_with_data(bytes, data).unwrap_err())
}

fn model_with(weight: TensorProto) -> Vec<u8> {
    let mut builder = GraphBuilder::new();
    builder.input("x", DataType::Float, "n");
    builder.initializer("w", weight);
    builder.node("Add", &["x", "w"], &["y"]);
    builder.output("y", DataType::Float, "n");
    builder.encode()
}

fn without_data(element: DataType, count: usize) -> TensorProto {
    TensorProto {
        raw_data: None,
        ..TensorProto::inline(element, &[count], Vec::new())
    }
}

fn external(count: usize, location: &str, offset: &str) -> TensorProto {
    let mut tensor = without_data(DataType::Float, count);
    tensor.set_data_location(DataLocation::External);
    for (key, value) in [("location", location), ("offset", offset)] {
        tensor.external_data.push(StringStringEntryProto {
            key: Some(key.to_owned()),
            value: Some(value.to_owned()),
        });
    }
    tensor
}

#[test]
fn every_layout_gives_the_same_canonical_model() {
    for (count, pieces) in [(4, 0), (2048, 0), (2049, 1)] {
        let values = seeded_values("w", count);
        let raw = TensorProto::from_floats(&values);
        let data = [&[0; 3], raw.raw_data()].concat();
        let mut typed = without_data(DataType::Float, count);
        typed.float_data = values;

        let canonical = read_with_data(&model_with(raw), &[]).unwrap();
        assert_eq!(stored_pieces(&canonical).unwrap().len(), pieces);
        for other in [typed, external(count, "./sub/../weights.bin", "3")] {
            assert_eq!(
                read_with_data(&model_with(other), &data).unwrap(),
                canonical
            );
        }
    }
}

#[test]
fn a_large_tensor_is_cut_into_pieces() {
    let model = model_with(external(PIECE_BYTES / 4 + 1, "weights.bin", "0"));
    let canonical = read_with_data(&model, &vec![0; PIECE_BYTES + 4]).unwrap();
    let pieces = stored_pieces(&canonical).unwrap();
    assert_eq!(pieces.len(), 2);
    assert_eq!(pieces[0].length, PIECE_BYTES as u64);
    assert_eq!(pieces[1].id().unwrap(), Digest::of(&[0; 4]));
}

#[test]
fn small_tensors_are_read_from_a_data_file_in_any_order() {
    let mut builder = GraphBuilder::new();
    for (name, offset) in [("c", "8"), ("a", "0"), ("b", "4")] {
        builder.initializer(name, external(1, "weights.bin", offset));
    }
    let data = DataType::Float.encode(&[1.0, 2.0, 3.0]);
    let graph = Graph::decode(&read_with_data(&builder.encode(), &data).unwrap()).unwrap();
    for (name, expected) in [("a", 1.0), ("b", 2.0), ("c", 3.0)] {
        let tensor = graph.constant(graph.value_named(name)).unwrap();
        assert_eq!(tensor.small_values(), Some(vec![expected]));
    }
}

#[test]
fn integers_of_every_type_are_exact() {
    let cases: &[(DataType, &[i32], &[i64])] = &[
        (DataType::Bool, &[0, 1], &[0, 1]),
        (DataType::Int8, &[-128, 127], &[-128, 127]),
        (DataType::Uint8, &[255], &[255]),
        (DataType::Int16, &[-300], &[-300]),
        (DataType::Uint16, &[65535], &[65535]),
        (DataType::Int32, &[i32::MAX], &[i32::MAX as i64]),
        (DataType::Int4, &[0x7f, 0x08], &[-1, 7, -8]),
        (DataType::Uint2, &[0b00_10_11], &[3, 2, 0]),
    ];
    for (element, stored, expected) in cases {
        let mut tensor = without_data(*element, expected.len());
        tensor.int32_data = stored.to_vec();
        let graph = Graph::decode(&read_with_data(&model_with(tensor), &[]).unwrap()).unwrap();
        assert_eq!(
            graph.shapes().ints(graph.value_named("w")).unwrap(),
            *expected
        );
    }
    let too_large = TensorProto::inline(DataType::Uint64, &[], vec![0xff; 8]);
    assert_eq!(too_large.small_ints(), None);
    assert_eq!(TensorProto::from_floats(&[1.0]).small_ints(), None);
}

#[test]
fn a_bad_tensor_is_named() {
    let mut negative = TensorProto::from_floats(&[]);
    negative.dims = vec![-1];
    let cases = [
        (negative, "its dimensions [-1] are negative or overflow"),
        (
            without_data(DataType::Float, 2),
            "FLOAT [2] takes 8 bytes, but it has 0",
        ),
        (
            without_data(DataType::Undefined, 2),
            "its element type 0 is unknown",
        ),
        (
            external(1, "../weights.bin", "0"),
            "is outside the model's folder",
        ),
        (
            external(1, "/weights.bin", "0"),
            "is outside the model's folder",
        ),
        (external(1, ".", "0"), "names no file"),
        (external(1, "weights.bin", "x"), "its offset is `x`"),
        (
            external(2, "weights.bin", "1"),
            "is cut short: 8 bytes of at least 9",
        ),
    ];
    for (tensor, expected) in cases {
        let message = error_of(&model_with(tensor), &[0; 8]);
        assert!(message.starts_with("tensor `w`: "), "{message}");
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn other_files_are_recognised() {
    let pointer = b"version https://git-lfs.github.com/spec/v1\n";
    let cases: &[(&[u8], &str)] = &[
        (b"", "it is empty"),
        (pointer, "it is a Git LFS pointer"),
        (b"GGUF\x03\0\0\0", "it is a GGUF file"),
        (b"\xef\xbb\xbf <html>", "it is an HTML or XML page"),
        (b"{\"error\": 1}", "it is a JSON document"),
    ];
    for (bytes, expected) in cases {
        assert!(error_of(bytes, &[]).starts_with(expected), "{expected}");
    }
    let model = model_with(external(100, "weights.bin", "0"));
    assert!(error_of(&model, pointer).contains("is a Git LFS pointer"));
}

#[test]
fn a_file_cannot_carry_private_fields() {
    let mut tensor = TensorProto::from_floats(&[1.0]);
    tensor.expression = Some(Box::default());
    assert!(error_of(&model_with(tensor), &[]).contains("unknown field 2002"));
}

#[test]
fn every_cut_is_refused_and_no_damage_panics() {
    let model = model_with(TensorProto::from_floats(&[1.0]));
    for length in 1..model.len() {
        assert!(
            error_of(&model[..length], &[]).contains("cut short"),
            "{length}"
        );
    }
    for position in 0..model.len() {
        for flipped in [0x02, 0x88] {
            let mut damaged = model.clone();
            damaged[position] ^= flipped;
            if let Ok(canonical) = read_with_data(&damaged, &[]) {
                let decoded = ModelProto::decode(&canonical[..]).unwrap();
                assert_eq!(decoded.encode_to_vec(), canonical);
            }
        }
    }
}

#[test]
fn fields_may_come_in_any_order_and_a_graph_in_parts() {
    let whole = model_with(TensorProto::from_floats(&[1.0]));
    let mut late = ModelProto::decode(&whole[..]).unwrap();
    let mut early = ModelProto::default();
    early.opset_import.append(&mut late.opset_import);
    let outputs = &mut late.graph.as_mut().unwrap().output;
    early.graph.get_or_insert_default().output.append(outputs);
    let shuffled = [early.encode_to_vec(), late.encode_to_vec()].concat();
    assert_eq!(read_with_data(&shuffled, &[]).unwrap(), whole);
}

#[test]
fn an_outline_needs_no_data_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let mut builder = GraphBuilder::new();
    builder.weight("large", &[64, 64]);
    for (name, location) in [("a", "./two"), ("b", "one"), ("c", "two"), ("d", "../out")] {
        builder.initializer(name, external(1, location, "0"));
    }
    builder.write(&path);
    assert!(read_outline(&path).unwrap().encoded_len() < 1000);
    assert_eq!(data_locations(&path), ["two", "one"]);
    assert!(data_locations(Path::new("no such model")).is_empty());
}
