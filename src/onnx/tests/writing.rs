//! Encoded models, and the files that they are laid out as.

use anyhow::bail;
use prost::Message;

use crate::digest::Digest;
use crate::onnx::builder::GraphBuilder;
use crate::onnx::proto::StringStringEntryProto;
use crate::onnx::{
    DataFiles, DataType, Expression, FilePlan, Graph, Interface, ModelProto, Piece, ScopeId,
    Segment, TensorProto, lay_out, map_tensors, read_encoded_outline, stored_pieces, with_metadata,
};

/// A tensor of bytes in one piece. The piece's content is taken to be all ones.
fn stored(length: usize) -> TensorProto {
    TensorProto {
        raw_data: None,
        pieces: vec![Piece::new(Digest::of(b"ones"), length as u64)],
        ..TensorProto::inline(DataType::Uint8, &[length], Vec::new())
    }
}

/// A tensor of bytes that is computed from `operand`. The result is taken to be all twos.
fn derived(length: usize, operand: TensorProto) -> TensorProto {
    let expression = Expression {
        operands: vec![operand],
        length: length as u64,
        ..Expression::default()
    };
    TensorProto {
        pieces: Vec::new(),
        expression: Some(Box::new(expression)),
        ..stored(length)
    }
}

fn content(plan: &FilePlan) -> Vec<u8> {
    let mut bytes = Vec::new();
    for segment in &plan.segments {
        let end = bytes.len() + segment.length() as usize;
        match segment {
            Segment::Bytes(literal) => bytes.extend(literal),
            Segment::Piece(_) => bytes.resize(end, 1),
            Segment::Derived(_) => bytes.resize(end, 2),
        }
    }
    assert_eq!(bytes.len() as u64, plan.length);
    bytes
}

fn data_files(wanted: Option<bool>, chunk_bytes: Option<u64>) -> DataFiles {
    DataFiles {
        wanted,
        name: "data".to_owned(),
        chunk_bytes,
    }
}

/// Has a field of every number around those that are handled one by one, and a tensor in each kind of place.
fn sample() -> GraphBuilder {
    let mut branch = GraphBuilder::new();
    branch.initializer("inner", derived(3000, stored(12_000)));
    branch.node("Identity", &["inner"], &["result"]);
    branch.output("result", DataType::Uint8, "?");

    let mut builder = GraphBuilder::new();
    builder.metadata("author", "nobody");
    builder.input("flag", DataType::Bool, "");
    builder.input("shape", DataType::Int64, "200");
    builder.ints("shape", &[1; 200]);
    builder.initializer("first", stored(10_000));
    builder
        .node("Constant", &[], &["second"])
        .tensor("value", stored(9000));
    builder
        .node("If", &["flag"], &["third"])
        .subgraph("then_branch", &branch);
    builder
        .node("Concat", &["first", "second", "third"], &["y"])
        .int("axis", 0)
        .named("join");
    builder.value_info("third", DataType::Uint8, "n");
    builder.output("y", DataType::Uint8, "n, ?");
    builder
}

#[test]
fn an_unchanged_graph_keeps_its_bytes() {
    let mut model = sample().model();
    model.doc_string = Some("before the graph".to_owned());
    let main = model.graph.as_mut().unwrap();
    main.doc_string = Some("between the lists".to_owned());
    main.metadata_props = model.metadata_props.clone();
    main.node[2].doc_string = Some("long ".repeat(100));
    main.node[1].name = Some(String::new());
    let encoded = model.encode_to_vec();

    assert_eq!(Graph::decode(&encoded).unwrap().encode().unwrap(), encoded);
    assert_eq!(
        Graph::decode(&model.encode_to_vec())
            .unwrap()
            .into_model()
            .unwrap(),
        model
    );
    assert_eq!(map_tensors(&encoded, |_| Ok(())).unwrap(), encoded);
}

#[test]
fn a_deeply_nested_expression_can_be_held() {
    let mut tensor = stored(1);
    for _ in 0..60 {
        tensor = derived(1, tensor);
    }
    let mut graph = sample().graph();
    let value = graph.add_initializer(ScopeId::MAIN, "deep", tensor.clone());
    assert_eq!(graph.constant(value), Some(&tensor));
}

#[test]
fn tensors_are_visited_in_one_order() {
    let encoded = sample().encode();
    let pieces = stored_pieces(&encoded).unwrap();
    let lengths: Vec<u64> = pieces.iter().map(|piece| piece.length).collect();
    assert_eq!(lengths, [10_000, 9000, 12_000]);

    let failure = map_tensors(&encoded, |tensor| match tensor.byte_length() {
        9000 => bail!("refused"),
        _ => Ok(()),
    });
    assert_eq!(
        format!("{:#}", failure.unwrap_err()),
        "tensor `second`: refused"
    );
}

#[test]
fn one_file_has_all_tensors_as_raw_data() {
    let encoded = sample().encode();
    let (file, others) = lay_out(&encoded, &data_files(None, None)).unwrap();
    assert!(others.is_empty());
    let expected = map_tensors(&encoded, |tensor| {
        if tensor.raw_data.is_none() {
            let byte = if tensor.expression.take().is_some() {
                2
            } else {
                1
            };
            tensor.raw_data = Some(vec![byte; tensor.element_count()]);
            tensor.pieces.clear();
        }
        Ok(())
    });
    assert_eq!(content(&file), expected.unwrap());
}

#[test]
fn data_files_are_aligned_and_chunked() {
    let layout = data_files(Some(true), Some(20_000));
    let (file, others) = lay_out(&sample().encode(), &layout).unwrap();
    let mut places = Vec::new();
    map_tensors(&content(&file), |tensor| {
        let entries: Vec<&str> = tensor
            .external_data
            .iter()
            .map(|entry| entry.value())
            .collect();
        places.push(entries.join(" "));
        Ok(())
    })
    .unwrap();
    // The subgraph's tensor has become an initializer of the main graph, and so comes before the node's.
    assert_eq!(
        places,
        ["", "data 0 10000", "data 10048 3000", "data_1 0 9000"]
    );

    let [(first_name, first), (second_name, second)] = &others[..] else {
        panic!("expected two data files");
    };
    assert_eq!([first_name, second_name], ["data", "data_1"]);
    assert_eq!(
        content(first),
        [vec![1; 10_000], vec![0; 48], vec![2; 3000]].concat()
    );
    assert_eq!(content(second), [1; 9000]);
}

#[test]
fn a_model_over_two_gibibytes_needs_a_data_file() {
    let encoded = sample().initializer("huge", stored(1 << 31)).encode();
    let (file, others) = lay_out(&encoded, &data_files(None, None)).unwrap();
    assert!(file.length < 10_000);
    assert_eq!(others.len(), 1);
    let refusal = lay_out(&encoded, &data_files(Some(false), None))
        .err()
        .unwrap();
    assert!(refusal.to_string().contains("ONNX allows 2 GiB"));
}

#[test]
fn an_outline_has_the_ports_and_no_nodes() {
    let builder = sample();
    let outline = read_encoded_outline(&builder.encode()).unwrap();
    let mut expected = builder.model();
    let main = expected.graph.take().unwrap();
    let ports = expected.graph.get_or_insert_default();
    ports.input = main.input;
    ports.output = main.output;
    assert_eq!(outline, expected);

    let interface = Interface::of(&builder.encode()).unwrap();
    let expected = serde_json::json!({
        "inputs": [{"name": "flag", "type": "bool[]"}],
        "outputs": [{"name": "y", "type": "uint8[n, ?]"}],
    });
    assert_eq!(serde_json::to_value(interface).unwrap(), expected);
}

#[test]
fn metadata_is_edited_in_place() {
    let mut builder = sample();
    builder.function("after_the_metadata", &GraphBuilder::new());
    let original = builder.encode();
    let added = with_metadata(&original, |entries| {
        entries.push(StringStringEntryProto {
            key: Some("key".to_owned()),
            value: Some("value".to_owned()),
        });
    });
    assert_eq!(added.unwrap(), builder.metadata("key", "value").encode());

    let cleared = with_metadata(&original, Vec::clear).unwrap();
    assert!(
        ModelProto::decode(&cleared[..])
            .unwrap()
            .metadata_props
            .is_empty()
    );
    assert!(with_metadata(&original[..40], Vec::clear).is_err());
}
