//! `[vars]`, `--set` and braces.

use super::support::{assert_refused, error_text, load, try_load};

const BLOCKS: &str = r#"
vars = { block = 64, version = "1", folders.out = "onnx" }
models.m = "m.onnx"
steps.q4 = { op = "nbits", block_size = "{block}", output = "{model}_{step}_{block}_v{version}.onnx" }
"#;

#[test]
fn a_lone_variable_keeps_its_type_and_others_become_text() {
    let step = &load(BLOCKS).steps[0];
    assert_eq!(step.op.options["block_size"], 64);
    assert_eq!(step.output.as_ref().unwrap().name, "m_q4_64_v1.onnx");
}

#[test]
fn an_override_takes_the_type_of_the_variable() {
    let overrides = [
        ("block", "0x20"),
        ("version", "0x20{x}"),
        ("folders.out", "x"),
    ];
    let step = &try_load(BLOCKS, &overrides).unwrap().steps[0];
    assert_eq!(step.op.options["block_size"], 32);
    assert_eq!(step.output.as_ref().unwrap().name, "m_q4_32_v0x20{x}.onnx");
}

#[test]
fn an_override_of_no_variable_is_refused() {
    let error = error_text(try_load(BLOCKS, &[("blocks", "32")]));
    assert!(
        error.contains("`--set blocks` names no variable"),
        "{error}"
    );
    assert!(error.ends_with("did you mean `block`?"), "{error}");
}

#[test]
fn an_error_in_an_override_points_at_the_command_line() {
    let error = error_text(try_load(BLOCKS, &[("block", "1.5")]));
    assert!(error.contains("--> --set block:1:9"), "{error}");
}

#[test]
fn variables_nest_and_double_braces_are_literal() {
    let recipe = load("vars = { a = '{b}/{{x}}', b = 'in' }\nmodels.m = '{a}.onnx'");
    assert_eq!(recipe.models[0].location.to_string(), "in/{x}.onnx");
}

#[test]
fn an_error_shows_its_line_with_a_caret() {
    let error = error_text(try_load("vars.source = 'a'\nmodels.m = '{sorce}'", &[]));
    let expected = "\
error: unknown variable `sorce`
 --> recipe.toml:2:12
  |
2 | models.m = '{sorce}'
  |            ^^^^^^^^^
  |
  = help: did you mean `{source}`?";
    assert_eq!(error, expected);
}

#[test]
fn mistakes_are_refused() {
    assert_refused(
        "models.m = 'a{b'",
        "this string has an unmatched brace",
        "'a{b'",
        Some("write `{{` or `}}` for a literal one"),
    );
    assert_refused(
        "vars = { a = '{b}', b = 'x{a}' }\nmodels.m = '{a}'",
        "variables form a cycle, or nest too deep: a -> b -> a",
        "'x{a}'",
        None,
    );
    assert_refused(
        "vars.a = [1]\nmodels.m = 'x{a}'",
        "the variable `a` is a list or table, so it cannot be part of a string",
        "'x{a}'",
        None,
    );
    assert_refused(
        "vars.step = 1",
        "`step` is a variable that each step defines itself",
        "step",
        Some("rename this one"),
    );
}

#[test]
fn variables_that_double_at_each_level_meet_a_bound() {
    let mut text = "models.m = '{v30}'\nvars.v0 = 'x'\n".to_owned();
    for level in 0..30 {
        text += &format!("vars.v{} = '{{v{level}}}{{v{level}}}'\n", level + 1);
    }
    let error = error_text(try_load(&text, &[]));
    assert!(error.contains("expand to more than 1 MiB"), "{error}");
}
