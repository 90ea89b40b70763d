//! Joins the user's settings for `sbatch`, from arguments and from variables, with what a job needs.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};

const MEMORY_VARIABLES: [&str; 3] = [
    "SBATCH_MEM_PER_NODE",
    "SBATCH_MEM_PER_CPU",
    "SBATCH_MEM_PER_GPU",
];
const CLUSTER_VARIABLES: [&str; 2] = ["SLURM_CLUSTERS", "SBATCH_CLUSTERS"];
/// These are meant for the user's own scripts. They would multiply a job, hold up its number, take
/// its log away, or tie it to the nodes of a job in which qbuild itself runs.
const IGNORED_VARIABLES: [&str; 5] = [
    "SBATCH_ARRAY_INX",
    "SBATCH_WAIT",
    "SBATCH_INPUT",
    "SBATCH_ERROR",
    "SLURM_HOSTFILE",
];

#[derive(Default)]
pub struct SbatchSettings {
    /// Those that go to `sbatch` as they are.
    arguments: Vec<String>,
    export: Option<String>,
    /// Between commas.
    pub clusters: Option<String>,
    pub sets_memory: bool,
    pub moves_log: bool,
}

/// What qbuild asks for one job.
pub struct JobRequest<'a> {
    pub name: String,
    pub mebibytes: u64,
    pub log: &'a Path,
}

impl SbatchSettings {
    /// An argument overrides a variable, as it does for `sbatch`.
    pub fn new(arguments: &[String]) -> Result<Self> {
        let mut settings = Self {
            export: variable("SBATCH_EXPORT"),
            clusters: CLUSTER_VARIABLES.into_iter().find_map(variable),
            sets_memory: MEMORY_VARIABLES.into_iter().find_map(variable).is_some(),
            ..Self::default()
        };
        let mut arguments = arguments.iter().peekable();
        while let Some(argument) = arguments.next() {
            let (option, attached) = split_option(argument);
            match option {
                "--export" => {
                    let value = attached.or_else(|| arguments.next().map(String::as_str));
                    settings.export = value.map(str::to_owned);
                    continue;
                }
                // qbuild waits anyway, and needs the job's number at once.
                "--wait" | "-W" | "--quiet" | "-Q" => continue,
                "--array" | "-a" | "--wrap" | "--test-only" => bail!(
                    "`--slurm-arg={option}` cannot be used, since each step is exactly one job"
                ),
                "--clusters" | "--cluster" | "-M" => {
                    let value = attached.or_else(|| arguments.peek().map(|next| next.as_str()));
                    settings.clusters = value.map(str::to_owned);
                }
                "--output" | "-o" | "--error" | "-e" => settings.moves_log = true,
                "--mem" => settings.sets_memory = true,
                _ if option.starts_with("--mem-per-") => settings.sets_memory = true,
                _ => {}
            }
            settings.arguments.push(argument.clone());
        }
        Ok(settings)
    }

    /// Adds all but the script and its arguments.
    pub fn apply(&self, sbatch: &mut Command, request: &JobRequest) {
        sbatch.args(["--parsable", "--no-requeue", "--nodes=1", "--ntasks=1"]);
        sbatch.arg(format!("--job-name={}", request.name));
        sbatch.arg(format!("--output={}", literal_pattern(request.log)));
        // Slurm refuses two ways of asking for memory.
        if !self.sets_memory {
            sbatch.arg(format!("--mem={}M", request.mebibytes));
        }
        sbatch.args(&self.arguments);

        for name in IGNORED_VARIABLES {
            sbatch.env_remove(name);
        }
        for name in MEMORY_VARIABLES.into_iter().chain(CLUSTER_VARIABLES) {
            if variable(name).is_none() {
                sbatch.env_remove(name);
            }
        }
        // The user's list may hold secrets, so it stays off the command line.
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let export = self.export.as_deref().unwrap_or("ALL");
        sbatch.env("SBATCH_EXPORT", with_needed_variables(export, names));
    }
}

/// An empty variable is unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The option in `--name=value` or `-nvalue`, and the value if the argument has one.
fn split_option(argument: &str) -> (&str, Option<&str>) {
    let parts = if argument.starts_with("--") {
        argument.split_once('=')
    } else {
        argument.split_at_checked(2)
    };
    match parts {
        Some((option, "")) => (option, None),
        Some((option, value)) => (option, Some(value)),
        None => (argument, None),
    }
}

/// Slurm reads a log's path as a pattern, in which `%` starts a field. A path with a backslash has
/// no fields, and there a backslash escapes what follows it.
fn literal_pattern(path: &Path) -> String {
    let path = path.to_string_lossy();
    if path.contains('\\') {
        return path.replace('\\', r"\\");
    }
    path.replace('%', "%%")
}

/// Adds to a value of `--export` those of `names` that a job needs. Slurm looks up their values.
fn with_needed_variables(export: &str, names: impl Iterator<Item = String>) -> String {
    let is = |keyword: &str| export.eq_ignore_ascii_case(keyword);
    if is("ALL") {
        return export.to_owned();
    }
    let mut needed = Vec::new();
    for name in names {
        let is_listed = export
            .split(',')
            .any(|item| item.split('=').next() == Some(&name));
        if is_needed_by_job(&name) && !is_listed {
            needed.push(name);
        }
    }
    if needed.is_empty() {
        return export.to_owned();
    }
    if is("NONE") || is("NIL") {
        return needed.join(",");
    }
    format!("{export},{}", needed.join(","))
}

/// A job must reach the remote, and load ONNX Runtime with the libraries that it links to.
fn is_needed_by_job(name: &str) -> bool {
    name.starts_with("AWS_")
        || name.starts_with("SSL_CERT_")
        || name.ends_with("_CA_BUNDLE")
        || name.to_uppercase().ends_with("_PROXY")
        || name == "LD_LIBRARY_PATH"
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(arguments: &str) -> Result<SbatchSettings> {
        SbatchSettings::new(&Vec::from_iter(arguments.split(' ').map(str::to_owned)))
    }

    #[test]
    fn an_option_is_known_in_each_spelling() {
        for memory in ["--mem=1G", "--mem 1G", "--mem-per-cpu=1G", "--mem-per-g 1G"] {
            assert!(settings(memory).unwrap().sets_memory, "{memory}");
        }
        for clusters in ["-Ma,b", "-M a,b", "--clusters=a,b", "--cluster a,b"] {
            let settings = settings(clusters).unwrap();
            assert_eq!(settings.clusters.unwrap(), "a,b");
            assert_eq!(settings.arguments.join(" "), clusters);
        }
        for export in ["--export=A=1 -pcpu", "--export A=1 -Q --wait -pcpu"] {
            let settings = settings(export).unwrap();
            assert_eq!(settings.export.unwrap(), "A=1");
            assert_eq!(settings.arguments, ["-pcpu"]);
        }
        for refused in ["-a0-3", "--array=0-3", "--wrap true", "--test-only"] {
            assert!(settings(refused).is_err(), "{refused}");
        }
    }

    #[test]
    fn an_export_list_gains_only_the_names_that_a_job_needs() {
        let names = ["AWS_REGION", "HF_TOKEN", "no_proxy"].map(str::to_owned);
        for (given, wanted) in [
            ("ALL", "ALL"),
            ("none", "AWS_REGION,no_proxy"),
            ("NIL", "AWS_REGION,no_proxy"),
            ("A,AWS_REGION=there", "A,AWS_REGION=there,no_proxy"),
        ] {
            let export = with_needed_variables(given, names.iter().cloned());
            assert_eq!(export, wanted);
        }
        assert_eq!(with_needed_variables("NONE", std::iter::empty()), "NONE");
    }
}
