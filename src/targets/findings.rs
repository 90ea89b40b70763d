//! Holds the forms of a model against the table, and puts the result into words.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::form::Form;
use super::table::{Effect, Limit, limits_on};
use super::target::{OLDEST_VERSION, Platform, Target};
use super::used_forms::{UsedForm, UsedForms};

struct Finding {
    limit: &'static Limit,
    /// Otherwise only older versions than the target's have the fault.
    is_current: bool,
}

impl Finding {
    fn is_fatal(&self) -> bool {
        self.is_current && matches!(self.limit.effect, Effect::Refused | Effect::Wrong)
    }
}

impl Target {
    /// Fails if the model cannot run on the target. Otherwise gives the warnings.
    pub fn check(self, used: &UsedForms) -> Result<Vec<String>> {
        let mut errors = Vec::new();
        let mut warnings = Vec::new();
        for used in used.iter() {
            let Some(finding) = self.finding(used.form) else {
                continue;
            };
            let text = describe(&self.runtime_with(&finding), finding.limit.effect, used);
            if finding.is_fatal() {
                errors.push(text);
            } else if finding.is_current {
                warnings.push(text);
            } else {
                let cured = Self {
                    version: Some(finding.limit.versions.end() + 1),
                    ..self
                };
                warnings.push(format!(
                    "{text}, or say that a later one will do: `target = \"{cured}\"`"
                ));
            }
        }
        ensure!(errors.is_empty(), errors.join("\n"));
        Ok(warnings)
    }

    /// How many warnings these forms would bring, or `None` if one of them cannot run.
    pub fn warning_count(self, forms: &[Form]) -> Option<usize> {
        let findings: Vec<Finding> = forms
            .iter()
            .filter_map(|form| self.finding(*form))
            .collect();
        if findings.iter().any(Finding::is_fatal) {
            return None;
        }
        Some(findings.len())
    }

    pub fn can_run(self, form: Form) -> bool {
        self.warning_count(&[form]).is_some()
    }

    /// Whether a form brings neither an error nor a warning.
    pub fn suits(self, form: Form) -> bool {
        self.finding(form).is_none()
    }

    /// Of those that the table knows, the newest that suits the target.
    pub fn newest_opset(self) -> i64 {
        const NEWEST_KNOWN: i64 = 29;
        let mut versions = (1..=NEWEST_KNOWN).rev();
        let newest = versions.find(|version| self.suits(Form::Opset(*version)));
        newest.unwrap_or(NEWEST_KNOWN)
    }

    fn finding(self, form: Form) -> Option<Finding> {
        let version = self.version.unwrap_or(self.platform.newest_version());
        if let Some(limit) = limit_in(self.platform, version, form) {
            return Some(Finding {
                limit,
                is_current: true,
            });
        }
        if self.version.is_some() {
            return None;
        }
        let limit = limits_on(self.platform, form).next()?;
        Some(Finding {
            limit,
            is_current: false,
        })
    }

    /// Such as "ONNX Runtime before 1.24 on cpu".
    fn runtime_with(self, finding: &Finding) -> String {
        let platform = self.platform.name();
        let (first, last) = finding.limit.versions.clone().into_inner();
        if finding.limit.effect == Effect::LeftOutOfSomeBuilds {
            format!("the build of ONNX Runtime that transformers.js 4 has for {platform}")
        } else if last == u32::MAX {
            format!("the runtime on {platform}")
        } else if first == OLDEST_VERSION {
            format!("ONNX Runtime before 1.{} on {platform}", last + 1)
        } else {
            format!("ONNX Runtime 1.{first} to 1.{last} on {platform}")
        }
    }
}

/// A version of ONNX Runtime that comes with a program.
pub struct ShippedRuntime {
    program: &'static str,
    platform: Platform,
    version: u32,
}

impl ShippedRuntime {
    pub const fn new(program: &'static str, platform: Platform, version: u32) -> Self {
        Self {
            program,
            platform,
            version,
        }
    }
}

/// One warning for each form and program that cannot run it. Speed is left out, since a folder of variants has
/// one for each platform.
pub fn warnings_for(runtimes: &[ShippedRuntime], used: &UsedForms) -> Vec<String> {
    let mut warnings = Vec::new();
    for used in used.iter() {
        let mut platforms: BTreeMap<(&str, Effect), Vec<&str>> = BTreeMap::new();
        for runtime in runtimes {
            if let Some(limit) = limit_in(runtime.platform, runtime.version, used.form)
                && limit.effect != Effect::Slow
            {
                let names = platforms
                    .entry((runtime.program, limit.effect))
                    .or_default();
                names.push(runtime.platform.name());
            }
        }
        for ((program, effect), names) in platforms {
            warnings.push(describe(
                &format!("{program} on {}", names.join(" or ")),
                effect,
                used,
            ));
        }
    }
    warnings
}

fn limit_in(platform: Platform, version: u32, form: Form) -> Option<&'static Limit> {
    limits_on(platform, form).find(|limit| limit.versions.contains(&version))
}

fn describe(runtime: &str, effect: Effect, used: &UsedForm) -> String {
    let verb = match effect {
        Effect::Refused | Effect::LeftOutOfSomeBuilds => "cannot load",
        Effect::Wrong => "gives wrong values for",
        Effect::Slow => "is slow with",
    };
    let mut text = format!("{runtime} {verb} {}", used.form);
    if let Some(example) = &used.example {
        text += &format!(", as in `{example}`");
    }
    format!("{text}; try {}", used.form.cure())
}
