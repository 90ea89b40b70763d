//! The arguments of every command.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};

const EXAMPLES: &str = "\
Examples:
  qbuild recipes/minilm.toml                          everything that the recipe publishes
  qbuild recipes/parakeet.toml --set source=export    with another value for a variable
  qbuild recipes/parakeet.toml encoder:q4 int8        only these targets
  qbuild recipes/parakeet.toml --dry-run              what would run, and why

Exit status: 0 done, 1 a step failed, 2 bad recipe or usage.";

/// Builds quantized variants of ONNX models from a TOML recipe, and reruns only what changed.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(arg_required_else_help = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub build: BuildArgs,
}

#[derive(Subcommand)]
pub enum Command {
    /// Quantize a folder of models, with the flags of `optimum-cli onnxruntime quantize`
    Quantize(QuantizeArgs),
    /// Rank the nodes of a step by the error that converting each one adds
    Rank(RankArgs),
    /// Pin a recipe's git includes and hub files, in a lock file beside it
    Lock(LockArgs),
    /// Compare a folder with its manifest
    Check(CheckArgs),
    /// Measure, check or shrink the cache
    Cache(CacheArgs),
    /// Do one step that `--executor slurm` has sent
    #[command(hide = true)]
    Job(JobArgs),
}

#[derive(Args)]
pub struct BuildArgs {
    /// A recipe, or a folder of them
    #[arg(required = true)]
    pub recipe: Option<PathBuf>,
    /// STEP, MODEL:STEP, or more recipes [default: everything published]
    #[arg(value_name = "TARGET")]
    pub targets: Vec<PathBuf>,
    /// The output folder [default: out/<recipe file stem>]. Several recipes get a folder each in it
    #[arg(short, long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub load: LoadArgs,
    /// Move the lock file's branches and tags on, as `qbuild lock --update` does
    #[arg(long, conflicts_with_all = ["locked", "offline", "dry_run"])]
    pub refresh: bool,
    /// Write qbuild-manifest.json beside the outputs
    #[arg(long)]
    pub manifest: bool,
    /// Write a report: FILE ends in .md, .html or .json. May be repeated
    #[arg(long, value_name = "FILE", value_parser = super::report::check_name)]
    pub report: Vec<PathBuf>,
    /// Time each result and its fp32 model on one sample
    #[arg(long)]
    pub latency: bool,
    #[command(flatten)]
    pub run: RunArgs,
}

/// What decides how a recipe and its sources are read.
#[derive(Args)]
pub struct LoadArgs {
    /// Override a variable of the recipe
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub set: Vec<(String, String)>,
    /// Fail if the lock file would have to change
    #[arg(long)]
    pub locked: bool,
    /// Use no network
    #[arg(long)]
    pub offline: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Sharing")]
pub struct RemoteArgs {
    /// A shared cache: s3://BUCKET/PREFIX, or a folder
    #[arg(long, value_name = "URL", env = "QBUILD_REMOTE", hide_env_values = true)]
    pub remote: Option<String>,
    /// Take results from the remote, and give it none
    #[arg(long, env = "QBUILD_REMOTE_READ_ONLY", value_parser = BoolishValueParser::new())]
    pub remote_read_only: bool,
    /// Give up on a remote that takes longer than this to answer, or to move 8 MiB
    #[arg(long, value_name = "TIME", env = "QBUILD_REMOTE_TIMEOUT", default_value = "30s")]
    pub remote_timeout: humantime::Duration,
}

#[derive(Args)]
#[command(next_help_heading = "Slurm")]
pub struct ExecutorArgs {
    /// Where large steps run. Slurm needs a --remote
    #[arg(long, value_enum, default_value_t = Executor::Local)]
    pub executor: Executor,
    /// Steps with a smaller input run on this machine
    #[arg(long, value_name = "SIZE", default_value = "64MB")]
    pub slurm_min_size: ByteSize,
    /// One more argument for sbatch, such as --slurm-arg=--partition=cpu. May be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    pub slurm_arg: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Executor {
    Local,
    Slurm,
}

#[derive(Args)]
pub struct LockArgs {
    /// Recipes, or folders of them
    #[arg(required = true, value_name = "RECIPE")]
    pub recipes: Vec<PathBuf>,
    /// Move each branch and tag to where it is now
    #[arg(long, conflicts_with = "offline")]
    pub update: bool,
    #[command(flatten)]
    pub load: LoadArgs,
    #[command(flatten)]
    pub cache: CacheFolder,
}

#[derive(Args)]
pub struct CheckArgs {
    /// A folder that was built with --manifest
    pub folder: PathBuf,
    /// Also fail if the folder has files that the manifest does not list
    #[arg(long)]
    pub strict: bool,
    /// Print the result as one JSON document
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct JobArgs {
    pub ticket: String,
    #[command(flatten)]
    pub remote: RemoteArgs,
}

#[derive(Args)]
pub struct CacheFolder {
    /// The cache folder
    #[arg(long = "cache", value_name = "DIR", env = "QBUILD_CACHE", default_value = "cache", global = true)]
    pub path: PathBuf,
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub cache: CacheFolder,
    /// How many threads to use [default: one for each core]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub jobs: Option<u16>,
    /// Say what would run, and write nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,
    /// After a failure, go on with the steps that do not depend on it
    #[arg(short, long)]
    pub keep_going: bool,
    /// Run steps even if the cache has their results
    #[arg(short = 'B', long)]
    pub force: bool,
    /// Say why each step runs or does not
    #[arg(long)]
    pub explain: bool,
    /// Print only warnings and errors
    #[arg(short, long)]
    pub quiet: bool,
    /// Print the result as one JSON document
    #[arg(long)]
    pub json: bool,
    /// Run commands that come from a git include
    #[arg(long, env = "QBUILD_ALLOW_COMMANDS", value_parser = BoolishValueParser::new())]
    pub allow_commands: bool,
    #[command(flatten)]
    pub remote: RemoteArgs,
    #[command(flatten)]
    pub executor: ExecutorArgs,
}

#[derive(Args)]
pub struct QuantizeArgs {
    /// The folder with the models to quantize
    #[arg(long = "onnx_model", visible_alias = "onnx-model", value_name = "DIR")]
    pub onnx_model: PathBuf,
    /// The folder for the quantized models
    #[arg(short, long, alias = "out", value_name = "DIR")]
    pub output: PathBuf,
    /// One scale for each output channel
    #[arg(long = "per_channel", visible_alias = "per-channel")]
    pub per_channel: bool,
    #[command(flatten)]
    pub preset: Preset,
    #[command(flatten)]
    pub run: RunArgs,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Preset {
    /// For ARM64: int8 weights
    #[arg(long)]
    pub arm64: bool,
    /// For AVX2: uint8 weights
    #[arg(long)]
    pub avx2: bool,
    /// For AVX-512: int8 weights
    #[arg(long)]
    pub avx512: bool,
    /// For AVX-512 with VNNI: int8 weights
    #[arg(long = "avx512_vnni", alias = "avx512-vnni")]
    pub avx512_vnni: bool,
    /// Refused, as in Optimum: TensorRT needs static quantization
    #[arg(long)]
    pub tensorrt: bool,
    /// An ort_config.json, or its folder, to take the settings from
    #[arg(short, long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Args)]
pub struct RankArgs {
    /// The recipe
    pub recipe: PathBuf,
    /// STEP or MODEL:STEP
    pub target: String,
    /// A .npz file or a folder of them [default: the step's verify.data, or else its calibration]
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,
    /// The array of --data that feeds an input of another name
    #[arg(long, value_name = "INPUT=ARRAY", value_parser = assignment, requires = "data")]
    pub input: Vec<(String, String)>,
    /// How many samples to measure each node on
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..))]
    pub samples: u32,
    /// How many nodes to print `exclude` lines for
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub top: usize,
    #[command(flatten)]
    pub load: LoadArgs,
    #[command(flatten)]
    pub run: RunArgs,
}

#[derive(Args)]
pub struct CacheArgs {
    #[command(subcommand)]
    pub command: CacheCommand,
    #[command(flatten)]
    pub cache: CacheFolder,
    /// Print the result as one JSON document
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum CacheCommand {
    /// Show where the cache is and what it holds
    Info,
    /// Read everything, and remove what is damaged. Exits 1 if anything was
    Verify,
    /// Remove what no result uses, and the least recently used results beyond the limits
    Gc {
        /// The size to stay within, such as 20GB
        #[arg(long, value_name = "SIZE")]
        max_size: Option<ByteSize>,
        /// Remove results unused for longer than this, such as 30d
        #[arg(long, value_name = "TIME")]
        max_age: Option<humantime::Duration>,
    },
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("expected NAME=VALUE")
}
