//! `dims` and `shapes`: gives the free dimensions of inputs a size.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::editor::Editor;
use super::options::Optimize;
use crate::onnx::{Dim, Graph};
use crate::suggest;

pub fn fix(editor: &mut Editor, options: &Optimize) -> Result<()> {
    if options.dims.is_empty() && options.shapes.is_empty() {
        return Ok(());
    }
    let graph = &mut editor.graph;
    let inputs = graph.required_inputs();
    let names: BTreeSet<String> = inputs
        .iter()
        .flat_map(|input| graph.dimension_names(*input))
        .collect();
    for (name, size) in &options.dims {
        ensure!(
            !names.is_empty(),
            "`dims` names `{name}`, but no input has a named dimension; use `shapes`"
        );
        ensure!(
            names.contains(name),
            "`dims` names `{name}`, which no input has; {}",
            suggest::hint(name, names.iter().map(String::as_str))
        );
        graph.fix_dimension(name, *size);
    }
    for (name, sizes) in &options.shapes {
        fix_shape(graph, name, sizes)?;
    }

    let shapes = graph.shapes();
    graph.declare_fixed_outputs(&shapes);
    for input in inputs {
        let sizes = shapes
            .of(input)
            .unwrap_or_default()
            .iter()
            .map(Dim::to_string);
        let name = &editor.graph[input].name;
        editor.note(format!(
            "the input `{name}` has the shape [{}]",
            Vec::from_iter(sizes).join(", ")
        ));
    }
    Ok(())
}

fn fix_shape(graph: &mut Graph, name: &str, sizes: &[i64]) -> Result<()> {
    let inputs = graph.required_inputs();
    let Some(&input) = inputs.iter().find(|input| graph[**input].name == name) else {
        let known = inputs.iter().map(|input| graph[*input].name.as_str());
        bail!(
            "`shapes` names `{name}`, which is no input; {}",
            suggest::hint(name, known)
        );
    };
    ensure!(
        graph[input].ty.element().is_some(),
        "`shapes` names `{name}`, which is no tensor"
    );
    if let Some(declared) = graph.input_shape(input) {
        let agrees =
            |(declared, size): (&Dim, &i64)| declared.fixed().is_none_or(|fixed| fixed == *size);
        ensure!(
            declared.len() == sizes.len() && declared.iter().zip(sizes).all(agrees),
            "`shapes` gives `{name}` the shape {sizes:?}, but the model takes [{}]",
            Vec::from_iter(declared.iter().map(Dim::to_string)).join(", ")
        );
    }
    graph.fix_input_shape(input, sizes);
    Ok(())
}
