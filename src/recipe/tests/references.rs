//! `step://` locations, and cycles through them.

use super::support::{assert_refused, error_text, load, targets, try_load};
use crate::recipe::Producer;

/// `q4` runs for every model and `half` for `b`. Those are the first steps, in that order.
fn recipe_with(lines: &str) -> String {
    format!(
        "models.a = 'a.onnx'
models.b = 'b.onnx'
steps.q4.op = 'nbits'
steps.half = {{ op = 'fp16', models = ['b'] }}
{lines}"
    )
}

/// An export named `pack` that reads one source.
fn pack(source: &str) -> String {
    format!(
        "steps.pack = {{ op = 'command', run = ['x'], outputs = ['o'], inputs.i = '{source}' }}\n"
    )
}

#[test]
fn each_form_has_its_producer() {
    let cases = [
        ("a.onnx", None),
        ("step://q4/a.onnx", Some(Producer::Step(0))),
        ("step://q4/b.onnx", Some(Producer::Step(1))),
        ("step://q4/", Some(Producer::Steps(vec![0, 1]))),
        ("step://q4", Some(Producer::Steps(vec![0, 1]))),
        ("step://half", Some(Producer::Steps(vec![2]))),
        ("step://make/any/file", Some(Producer::Export(1))),
        ("step://make", Some(Producer::Export(1))),
    ];
    for (source, expected) in cases {
        let make = "steps.make = { op = 'command', run = ['x'], outputs = ['any'] }";
        let recipe = load(&recipe_with(&(pack(source) + make)));
        let location = &recipe.exports[0].setup.inputs[0].location;
        assert_eq!(recipe.producer_of(location), expected, "{source}");
    }
}

#[test]
fn a_command_for_each_model_reads_that_models_result() {
    let recipe = load(&recipe_with(
        "steps.mix = { op = 'command', run = ['x'], inputs.'q4.onnx' = 'step://q4/{model}.onnx' }",
    ));
    assert_eq!(targets(&recipe)[3..], ["a:mix", "b:mix"]);
    for (mix, q4) in [(3, 0), (4, 1)] {
        let location = &recipe.steps[mix].setup.inputs[0].location;
        assert_eq!(recipe.producer_of(location), Some(Producer::Step(q4)));
    }
}

#[test]
fn a_result_can_be_a_model_of_the_step_that_made_it() {
    let recipe = load(&recipe_with("models.again = 'step://q4/a.onnx'"));
    assert_eq!(
        recipe.producer_of(&recipe.models[2].location),
        Some(Producer::Step(0))
    );
    assert!(targets(&recipe).contains(&"again:q4".to_owned()));
}

#[test]
fn a_result_that_no_step_makes_is_refused() {
    let of_half = "the step makes `step://half/b.onnx`";
    let cases = [
        (
            "step://halve/b.onnx",
            "unknown step `halve`",
            "did you mean `half`?",
        ),
        (
            "step://half/a.onnx",
            "`half` does not run for the model `a`",
            of_half,
        ),
        ("step://half/c.onnx", "unknown model `c`", of_half),
        (
            "step://half/b",
            "`half` makes no `b`: its results are named MODEL.onnx",
            of_half,
        ),
        (
            "step://idle/",
            "`idle` runs for no model",
            "check its `models`, and those of the step that it starts from",
        ),
    ];
    for (source, message, help) in cases {
        let text = recipe_with(&(pack(source) + "steps.idle = { op = 'copy', models = [] }"));
        assert_refused(&text, message, &format!("'{source}'"), Some(help));
    }
}

#[test]
fn a_result_is_refused_where_no_model_can_stand() {
    assert_refused(
        &recipe_with("files.copy = 'step://q4/a.onnx'"),
        "[files] cannot publish the result of `q4`",
        "'step://q4/a.onnx'",
        Some("give the step `q4` an `output`"),
    );
    for key in ["calibration", "verify.data"] {
        assert_refused(
            &recipe_with(&format!(
                "steps.s = {{ op = 'int8-static', calibration = 'd', for.a.{key} = 'step://q4/' }}"
            )),
            "the result of `q4` is a model, not sample data",
            "'step://q4/'",
            Some("only a command with `outputs` can make sample data"),
        );
    }
    assert_refused(
        &recipe_with("models.c = 'step://half'"),
        "`step://half/` is a folder, and a model is one file",
        "'step://half'",
        Some("the step makes `step://half/b.onnx`"),
    );
}

#[test]
fn a_models_name_cannot_lead_out_of_a_folder_of_results() {
    assert_refused(
        &recipe_with(&(pack("step://q4/") + "models.'../c' = 'c.onnx'")),
        "`../c.onnx` would leave the folder of results",
        "'step://q4/'",
        Some("rename the model"),
    );
}

#[test]
fn a_cycle_through_a_model_points_at_the_model() {
    assert_refused(
        &recipe_with("models.c = 'step://q4/c.onnx'"),
        "steps form a cycle: q4 -> q4",
        "'step://q4/c.onnx'",
        Some("a step runs for every model unless its `models` names some"),
    );
}

#[test]
fn cycles_are_found_through_every_kind_of_reference() {
    let cases = [
        (pack("step://pack/o"), "pack -> pack"),
        (
            pack("step://q4/") + "models.c = 'step://pack/o'",
            "pack -> q4 -> pack",
        ),
        (
            pack("step://q4/a.onnx") + "steps.q4.verify.data = 'step://pack/o'",
            "pack -> q4 -> pack",
        ),
        (
            pack("step://q4/a.onnx")
                + "steps.q4.verify.data = { text = 't', tokenizer = 'step://pack/o' }",
            "pack -> q4 -> pack",
        ),
        (
            pack("step://s/a.onnx")
                + "steps.s = { op = 'int8-static', calibration = 'step://pack/o' }",
            "pack -> s -> pack",
        ),
        (
            "steps.x = { op = 'command', run = ['x'], inputs.i = 'step://y/{model}.onnx' }
            steps.y = { op = 'copy', from = 'x' }"
                .to_owned(),
            "x -> y -> x",
        ),
        (
            "models.c = 'step://q4/d.onnx'\nmodels.d = 'step://q4/c.onnx'".to_owned(),
            "c:q4 -> d:q4 -> c:q4",
        ),
    ];
    for (lines, cycle) in cases {
        let error = error_text(try_load(&recipe_with(&lines), &[]));
        let expected = format!("error: steps form a cycle: {cycle}\n");
        assert!(error.starts_with(&expected), "{error}");
    }
}

#[test]
fn two_readers_of_one_result_are_no_cycle() {
    let both = "steps.both = { op = 'command', run = ['x'], outputs = ['o'], \
        inputs = { packed = 'step://pack/o', results = 'step://q4/' } }";
    assert_eq!(
        load(&recipe_with(&(pack("step://q4/") + both)))
            .exports
            .len(),
        2
    );
}
