//! Expressions against the kernels applied by hand, and what evaluating them reads.

use half::f16;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::evaluator::Evaluator;
use super::function::{BlockFormat, Function, Int8Codes};
use super::matrix::MatrixView;
use super::storage::MemoryStorage;
use super::stream::{TargetFile, has_content, write_files};
use crate::kernels::Simd;
use crate::kernels::bnb4::CodeBook;
use crate::kernels::nbits::Format;
use crate::kernels::range::{Channels, Magnitude};
use crate::onnx::builder::seeded_values;
use crate::onnx::{DataType, FilePlan, TensorProto};

fn pool() -> ThreadPool {
    ThreadPoolBuilder::new().num_threads(2).build().unwrap()
}

fn store(evaluator: Evaluator, shape: &[usize], values: &[f32]) -> TensorProto {
    evaluator
        .store(DataType::Float, shape, bytemuck::cast_slice(values))
        .unwrap()
}

fn weight(evaluator: Evaluator, rows: usize, columns: usize) -> TensorProto {
    store(
        evaluator,
        &[rows, columns],
        &seeded_values("weight", rows * columns),
    )
}

fn bytes(evaluator: Evaluator, tensor: &TensorProto) -> Vec<u8> {
    let mut bytes = vec![0; tensor.byte_length() as usize];
    evaluator.read_bytes(tensor, 0, &mut bytes).unwrap();
    bytes
}

fn blocks(view: MatrixView, bits: usize, symmetric: bool) -> BlockFormat {
    let format = Format {
        bits,
        block_size: 32,
        symmetric,
        half_scales: false,
    };
    BlockFormat {
        view,
        format,
        scale_type: DataType::Float,
    }
}

fn half(evaluator: Evaluator, tensor: &TensorProto) -> TensorProto {
    evaluator
        .derive(&Function::Float16, &[tensor])
        .unwrap()
        .remove(0)
}

fn int8(evaluator: Evaluator, tensor: &TensorProto, view: MatrixView) -> TensorProto {
    let codes = Int8Codes {
        matrices: vec![view],
        channels: Channels::Whole,
        group: 1,
        signed: true,
        shape: vec![view.rows, view.columns],
    };
    let scale = TensorProto::scalar(DataType::Float, 0.125);
    let zero_point = TensorProto::inline(DataType::Int8, &[], vec![-3i8 as u8]);
    evaluator
        .derive(&Function::Int8(codes), &[tensor, &scale, &zero_point])
        .unwrap()
        .remove(0)
}

/// A file of these tensors, each after a few bytes of its own.
fn plan_of(tensors: &[&TensorProto]) -> FilePlan {
    let mut plan = FilePlan::default();
    for tensor in tensors {
        plan.push_bytes(b"odd");
        plan.push_bytes(tensor.raw_data());
        for piece in &tensor.pieces {
            plan.push_piece(piece.clone());
        }
        if let Some(expression) = &tensor.expression {
            plan.push_derived(*expression.clone());
        }
    }
    plan
}

fn write_together(evaluator: Evaluator, plans: &[FilePlan]) -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let paths: Vec<_> = (0..plans.len())
        .map(|index| folder.path().join(index.to_string()))
        .collect();
    let targets: Vec<TargetFile> = paths
        .iter()
        .zip(plans)
        .map(|(path, plan)| TargetFile {
            path,
            plan,
            failure: String::new(),
        })
        .collect();
    write_files(evaluator, &targets, &|_, _| ()).unwrap();
    paths
        .iter()
        .map(|path| std::fs::read(path).unwrap())
        .collect()
}

#[test]
fn deriving_a_large_tensor_reads_and_stores_nothing() {
    let (storage, pool) = (MemoryStorage::default(), pool());
    let evaluator = Evaluator::new(&storage, &pool);
    let source = weight(evaluator, 512, 256);
    let results = evaluator
        .derive(
            &Function::Blocks(blocks(MatrixView::new(&source, 512), 4, true)),
            &[&source],
        )
        .unwrap();
    assert_eq!(results[0].dims, [256, 16, 16]);
    assert_eq!(results[1].dims, [256, 16]);
    assert_eq!(storage.take_bytes_read(), 0);
    assert_eq!(storage.bytes_stored() as u64, source.byte_length());
}

#[test]
fn halves_and_codes_are_those_of_each_value() {
    let (storage, pool) = (MemoryStorage::default(), pool());
    let evaluator = Evaluator::new(&storage, &pool);
    let values = seeded_values("weight", 131 * 97);
    let source = store(evaluator, &[131, 97], &values);

    let halves: Vec<f16> = values.iter().copied().map(f16::from_f32).collect();
    assert_eq!(
        bytes(evaluator, &half(evaluator, &source)),
        bytemuck::cast_slice::<f16, u8>(&halves)
    );

    let mut transposed_codes = Vec::new();
    for column in 0..97 {
        for row in 0..131 {
            transposed_codes
                .push(((values[row * 97 + column] / 0.125).round_ties_even() - 3.0) as i8 as u8);
        }
    }
    let view = MatrixView::new(&source, 131).transposed();
    assert_eq!(
        bytes(evaluator, &int8(evaluator, &source, view)),
        transposed_codes
    );
}

#[test]
fn files_that_are_written_together_read_their_source_once() {
    let (storage, pool) = (MemoryStorage::default(), pool());
    let evaluator = Evaluator::new(&storage, &pool);
    // Two pieces, of which the second is short.
    let source = weight(evaluator, 1100, 1001);
    let view = MatrixView::new(&source, 1100);
    let q4 = evaluator
        .derive(&Function::Blocks(blocks(view, 4, true)), &[&source])
        .unwrap();
    let bnb4 = Function::Bnb4 {
        view: view.transposed(),
        book: CodeBook::Nf4,
        block_size: 64,
        peak_type: DataType::Float,
    };
    let bnb4 = evaluator.derive(&bnb4, &[&source]).unwrap();
    let half_scales = half(evaluator, &q4[1]);
    let halves = half(evaluator, &source);
    let codes = int8(evaluator, &source, view);
    let files = [
        vec![&source],
        vec![&halves],
        vec![&codes],
        vec![&q4[0], &q4[1]],
        vec![&q4[0], &half_scales],
        vec![&bnb4[1], &bnb4[0]],
    ];

    let plans: Vec<FilePlan> = files.iter().map(|tensors| plan_of(tensors)).collect();
    let written = write_together(evaluator, &plans);
    assert_eq!(storage.take_bytes_read() as u64, source.byte_length());
    for (tensors, content) in files.iter().zip(written) {
        let expected: Vec<u8> = tensors
            .iter()
            .flat_map(|tensor| [b"odd".to_vec(), bytes(evaluator, tensor)].concat())
            .collect();
        assert!(content == expected);
    }
}

#[test]
fn a_file_is_compared_with_what_would_be_derived() {
    let (storage, pool) = (MemoryStorage::default(), pool());
    let evaluator = Evaluator::new(&storage, &pool);
    let plans = [plan_of(&[&half(evaluator, &weight(evaluator, 100, 100))])];
    let mut content = write_together(evaluator, &plans).remove(0);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), &content).unwrap();
    assert!(has_content(evaluator, file.path(), &plans[0]));
    content[12_345] ^= 1;
    std::fs::write(file.path(), &content).unwrap();
    assert!(!has_content(evaluator, file.path(), &plans[0]));
}

#[test]
fn answers_that_come_from_an_expression_are_those_of_its_values() {
    let (storage, pool) = (MemoryStorage::default(), pool());
    let evaluator = Evaluator::new(&storage, &pool);
    let source = weight(evaluator, 500, 200);
    let mut derived = vec![half(evaluator, &source)];
    for (bits, symmetric) in [(4, true), (8, true), (4, false)] {
        let function = Function::Blocks(blocks(MatrixView::new(&source, 500), bits, symmetric));
        derived.push(evaluator.derive(&function, &[&source]).unwrap().remove(1));
    }
    for tensor in derived {
        assert!(tensor.expression.is_some());
        let measured = Magnitude::of(Simd::best(), &evaluator.read_floats(&tensor).unwrap());
        assert_eq!(evaluator.magnitude(&tensor).unwrap(), measured);
    }
}

#[test]
fn the_ranges_of_a_large_tensor_are_measured_once() {
    let (storage, pool) = (MemoryStorage::default(), pool());
    let evaluator = Evaluator::new(&storage, &pool);
    let mut values = vec![0.5; 300 * 300];
    values[7 * 300 + 2] = -9.0;
    let source = store(evaluator, &[300, 300], &values);
    let view = MatrixView::new(&source, 300);
    for expected_reads in [source.byte_length(), 0] {
        let ranges = evaluator
            .channel_ranges(&source, view, Channels::Columns)
            .unwrap();
        assert_eq!(
            (ranges[1].low, ranges[2].low, ranges[2].high),
            (0.0, -9.0, 0.5)
        );
        assert_eq!(storage.take_bytes_read() as u64, expected_reads);
    }
}

#[test]
fn values_that_are_not_finite_are_found_and_left_out_of_the_magnitude() {
    let (storage, pool) = (MemoryStorage::default(), pool());
    let evaluator = Evaluator::new(&storage, &pool);
    for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let mut values = vec![-2.0; 5000];
        values[4999] = bad;
        let source = store(evaluator, &[5000], &values);
        assert!(evaluator.require_finite(&source).is_err());
        assert!(evaluator.require_finite(&half(evaluator, &source)).is_err());
        let expected = Magnitude {
            largest: 2.0,
            has_non_finite: true,
            has_nan: bad.is_nan(),
        };
        assert_eq!(evaluator.magnitude(&source).unwrap(), expected);
    }
}

#[test]
fn an_expression_of_another_version_is_refused() {
    let (storage, pool) = (MemoryStorage::default(), pool());
    let evaluator = Evaluator::new(&storage, &pool);
    let mut tensor = half(evaluator, &weight(evaluator, 100, 100));
    tensor.expression.as_mut().unwrap().function = r#"[0,"Float16"]"#.to_owned();
    let error = evaluator.read_floats(&tensor).unwrap_err();
    assert!(error.to_string().contains("another version of qbuild"));
}
