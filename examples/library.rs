//! Builds a recipe from Rust: `cargo run --release --example library -- recipes/minilm.toml q4`

use qbuild::Build;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let recipe = arguments
        .next()
        .ok_or("usage: library RECIPE [TARGET...]")?;
    let built = arguments
        .fold(Build::new(recipe).out("out/library"), Build::target)
        .run()?;
    for warning in &built.warnings {
        eprintln!("warning: {warning}");
    }
    for step in &built.steps {
        println!(
            "{}:{} was {}",
            step.model,
            step.name,
            if step.is_cached { "cached" } else { "built" }
        );
    }
    for output in &built.outputs {
        println!("{} has {} bytes", output.path.display(), output.bytes);
    }
    Ok(())
}
