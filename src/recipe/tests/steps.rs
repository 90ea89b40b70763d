//! `models`, `for`, `from`, and mistakes in a step's keys.

use super::support::{assert_refused, load, targets};

fn with_models(steps: &str) -> String {
    format!("models = {{ a = 'a.onnx', b = 'b.onnx' }}\n[steps]\n{steps}")
}

#[test]
fn for_changes_the_keys_of_one_model() {
    let recipe = load(&with_models(
        "q4 = { op = 'nbits', block_size = 16, for.b.block_size = 64 }",
    ));
    assert_eq!(targets(&recipe), ["a:q4", "b:q4"]);
    assert_eq!(recipe.steps[0].op.options["block_size"], 16);
    assert_eq!(recipe.steps[1].op.options["block_size"], 64);
}

#[test]
fn a_step_comes_after_the_one_that_it_starts_from() {
    let recipe = load(&with_models(
        "half = { op = 'fp16', from = 'q4' }\nq4.op = 'nbits'",
    ));
    assert_eq!(targets(&recipe), ["a:q4", "a:half", "b:q4", "b:half"]);
    let parents: Vec<Option<usize>> = recipe.steps.iter().map(|step| step.from).collect();
    assert_eq!(parents, [None, Some(0), None, Some(2)]);
}

#[test]
fn a_step_runs_only_where_the_one_that_it_starts_from_does() {
    let recipe = load(&with_models(
        "q4 = { op = 'nbits', models = ['b'] }
        half = { op = 'fp16', from = 'q4' }
        last = { op = 'copy', from = 'half' }",
    ));
    assert_eq!(targets(&recipe), ["b:q4", "b:half", "b:last"]);
}

#[test]
fn mistakes_in_from_are_refused() {
    assert_refused(
        &with_models("half = { op = 'fp16', from = 'halve' }"),
        "unknown step `halve`",
        "'halve'",
        Some("did you mean `half`?"),
    );
    assert_refused(
        &with_models(
            "x = { op = 'copy', models = ['b'] }\ny = { op = 'copy', from = 'x', models = ['a'] }",
        ),
        "`x` does not run for the model `a`",
        "'x'",
        None,
    );
    assert_refused(
        &with_models(
            "tail = { op = 'copy', from = 'y' }
            x = { op = 'copy', from = 'y' }
            y = { op = 'copy', from = 'x' }",
        ),
        "steps form a cycle: x -> y -> x",
        "'y'",
        None,
    );
}

#[test]
fn mistakes_in_keys_are_refused() {
    assert_refused(
        &with_models("q4 = { op = 'nbits', blocksize = 16 }"),
        "unknown key `blocksize` in a `nbits` step",
        "blocksize",
        Some("did you mean `block_size`?"),
    );
    assert_refused(
        &with_models("q4 = { op = 'nbits', for.c.bits = 8 }"),
        "unknown model `c`",
        "c",
        Some("expected one of `a`, `b`"),
    );
    assert_refused(
        &with_models("q4 = { op = 'nbits', output = '../q4.onnx' }"),
        "`../q4.onnx` would leave the output folder",
        "'../q4.onnx'",
        Some("give a name such as `onnx/model.onnx`; `--out` moves the folder"),
    );
    assert_refused(
        &with_models("q4 = { op = 'nbits', verify = { data = 'd.npz', min_cosine = 2 } }"),
        "expected a number from 0 to 1, found 2",
        "2",
        None,
    );
    assert_refused(
        &with_models("q4 = { op = 'nbits', verify.max_kl = 0.1 }"),
        "`max_kl` needs `data` to measure on",
        "max_kl",
        None,
    );
    assert_refused(
        &with_models("slim = { op = 'command', run = ['x'], inputs.'input.onnx' = 'f' }"),
        "`input.onnx` would overwrite `input.onnx` in the command's folder",
        "'input.onnx'",
        None,
    );
}
