//! `command`: runs a program in a scratch folder, for what only Python can do.

use anyhow::Result;

use super::op::{Context, Converted, Op};
use super::options::OptionError;
use super::program::Command;

impl Op for Command {
    fn normalize(&mut self) -> Result<(), OptionError> {
        const NOT_NAMES: &str = "expected names of variables";
        OptionError::unless(
            self.env.keys().all(|name| is_variable(name)),
            "env",
            NOT_NAMES,
        )?;
        OptionError::unless(
            self.pass_env.iter().all(|name| is_variable(name)),
            "pass_env",
            NOT_NAMES,
        )?;
        if self.run.first().is_none_or(String::is_empty) {
            let example = r#"["python", "export.py"]"#;
            let message = format!("expected the program and its arguments, such as {example}");
            return Err(OptionError::at("run", &message));
        }
        Ok(())
    }

    fn command(&self) -> Option<&Command> {
        Some(self)
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        Ok(Converted::plain((context.run_command)(self, model)?))
    }
}

fn is_variable(name: &str) -> bool {
    !name.is_empty() && !name.contains(['=', '\0'])
}
