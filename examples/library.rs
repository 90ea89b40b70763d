//! Builds a recipe from Rust: `cargo run --release --example library -- recipes/minilm.toml q4`
//!
//! It gives up after `TIME_LIMIT` seconds, if that variable is set.

use std::time::Duration;

use qbuild::{Build, CancelToken, Progress, Step};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let recipe = arguments
        .next()
        .ok_or("usage: library RECIPE [TARGET...]")?;
    let mut build = Build::new(recipe).out("out/library");
    for target in arguments {
        build = build.target(target);
    }
    if let Ok(seconds) = std::env::var("TIME_LIMIT") {
        build = build.cancel_with(&cancel_after(Duration::from_secs(seconds.parse()?)));
    }

    let built = build
        .run_with_progress(show)
        .inspect_err(|error| print_gates(error.steps()))?;
    print_gates(&built.steps);
    for output in &built.outputs {
        println!("{} has {} bytes", output.path.display(), output.bytes);
    }
    Ok(())
}

fn cancel_after(limit: Duration) -> CancelToken {
    let token = CancelToken::new();
    let for_timer = token.clone();
    std::thread::spawn(move || {
        std::thread::sleep(limit);
        for_timer.cancel();
    });
    token
}

fn show(progress: Progress) {
    match progress {
        Progress::Step(step) => {
            let state = if step.is_cached { "cached" } else { "built" };
            println!("{}:{} was {state}", step.model, step.name);
        }
        Progress::Warning(text) => eprintln!("warning: {text}"),
        _ => {}
    }
}

fn print_gates(steps: &[Step]) {
    for step in steps {
        for check in step.gate.iter().flat_map(|gate| &gate.checks) {
            let verdict = if check.passed { "meets" } else { "misses" };
            println!(
                "{}:{} {verdict} {} with {}",
                step.model, step.name, check.limit, check.measured
            );
        }
    }
}
