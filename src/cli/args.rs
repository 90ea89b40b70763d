//! The arguments of every command.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand, ValueEnum};

use super::flags::{
    CacheFolder, ConsentArgs, LoadArgs, RemoteArgs, RunArgs, WorkerArgs, assignment,
};
use crate::conventions::starter::Convention;
use crate::reports;
use crate::runtime::WORKER_COMMAND;
use crate::targets::Target;

const EXAMPLES: &str = "\
Examples:
  qbuild init export/                                 write a first recipe for a model
  qbuild recipes/minilm.toml                          everything that the recipe publishes
  qbuild recipes/parakeet.toml --set source=export    with another value for a variable
  qbuild recipes/parakeet.toml encoder:q4 int8        only these targets
  qbuild recipes/parakeet.toml --dry-run              what would run, and why
  qbuild recipes/ --locked --remote s3://models/ci    many recipes, with a shared cache

Exit status: 0 done, 1 a step failed, 2 bad recipe or usage.";

/// Builds quantized variants of ONNX models from a TOML recipe, and reruns only what changed.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(arg_required_else_help = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<CliCommand>,
    #[command(flatten)]
    pub build: BuildArgs,
}

#[derive(Subcommand)]
pub enum CliCommand {
    /// Write a first recipe for a model, a folder or a hub repository
    #[command(
        after_help = "Examples:\n  qbuild init export/\n  qbuild init hf://Xenova/all-MiniLM-L6-v2 -o minilm.toml"
    )]
    Init(InitArgs),
    /// Show what a model holds and how large its variants would be, or how two models differ
    #[command(
        after_help = "Examples:\n  qbuild inspect model.onnx\n  qbuild inspect model.onnx out/model/model.q4.onnx"
    )]
    Inspect(InspectArgs),
    /// Show a recipe's steps, and which are cached
    #[command(
        after_help = "Examples:\n  qbuild graph recipe.toml\n  qbuild graph recipe.toml --format dot | dot -Tsvg > graph.svg"
    )]
    Graph(GraphArgs),
    /// Quantize a folder of models, with the flags of `optimum-cli onnxruntime quantize`
    #[command(after_help = "Example:\n  qbuild quantize --onnx_model export --avx2 -o quantized")]
    Quantize(QuantizeArgs),
    /// Rank the nodes of a step by the error that converting each one adds
    #[command(after_help = "Example:\n  qbuild rank recipe.toml int8 --data samples.npz")]
    Rank(RankArgs),
    /// Write the feeds that a step's model gets from its sample data, as .npz files
    #[command(after_help = "Example:\n  qbuild samples recipe.toml int8 -o feeds")]
    Samples(SamplesArgs),
    /// Pin a recipe's git includes and hub files, in a lock file beside it
    #[command(after_help = "Examples:\n  qbuild lock recipe.toml\n  qbuild lock --update recipes/")]
    Lock(LockArgs),
    /// Compare a folder with its manifest
    #[command(after_help = "Example:\n  qbuild check out/parakeet")]
    Check(CheckArgs),
    /// Measure, check or shrink the cache
    #[command(after_help = "Examples:\n  qbuild cache info\n  qbuild cache gc --max-size 20GB")]
    Cache(CacheArgs),
    /// Print the JSON Schema of recipes, for editors
    #[command(after_help = "Example:\n  qbuild schema > qbuild.schema.json")]
    Schema,
    /// Print a script that completes qbuild's arguments in a shell
    #[command(after_help = "Example:\n  source <(qbuild completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Do one step that `--executor slurm` has sent
    #[command(hide = true)]
    Job(JobArgs),
    /// Run one model for the build that started this process
    #[command(hide = true, name = WORKER_COMMAND)]
    ModelWorker,
}

#[derive(Args)]
pub struct BuildArgs {
    /// A recipe, a folder of them, or - to read one from stdin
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
    /// Write README.md, a model card for the hub, beside the outputs
    #[arg(long)]
    pub model_card: bool,
    /// Print progress and the result as lines of JSON, for a program to read
    #[arg(long, conflicts_with = "json")]
    pub events: bool,
    /// Write a report: FILE ends in .md, .html or .json. May be repeated
    #[arg(long, value_name = "FILE", value_parser = reports::parse_path)]
    pub report: Vec<PathBuf>,
    /// Time each result and its fp32 model on one sample
    #[arg(long)]
    pub latency: bool,
    /// Build again whenever a recipe or a source changes
    #[arg(short, long, conflicts_with_all = ["force", "refresh"])]
    pub watch: bool,
    /// Write the files that the build read, as a rule for Make or Ninja
    #[arg(long, value_name = "FILE")]
    pub depfile: Option<PathBuf>,
    /// The target of that rule [default: all outputs]
    #[arg(long, value_name = "NAME", requires = "depfile")]
    pub depfile_target: Option<PathBuf>,
    #[command(flatten)]
    pub run: RunArgs,
}

#[derive(Args)]
pub struct InitArgs {
    /// A .onnx file, a folder with an export or a checkpoint, or hf://OWNER/REPO
    pub source: PathBuf,
    /// The recipe to write, or - to print it [default: named after the source]
    #[arg(short, long, value_name = "RECIPE")]
    pub output: Option<PathBuf>,
    /// The program that will load the files [default: told by the source's files]
    #[arg(long = "for", value_name = "CONSUMER")]
    pub convention: Option<Convention>,
    /// Where they will run: cpu, wasm, webgpu, cuda, tensorrt or qnn
    #[arg(long, value_parser = str::parse::<Target>)]
    pub target: Option<Target>,
}

#[derive(Args)]
pub struct InspectArgs {
    /// A path, or hf://OWNER/REPO/PATH
    pub model: String,
    /// A second model, to compare with
    pub other: Option<String>,
    /// How many rows each table has at most
    #[arg(long, value_name = "N", default_value_t = 10)]
    pub top: usize,
    /// Print everything as one JSON document
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct GraphArgs {
    /// A recipe, or a folder of them
    pub recipe: PathBuf,
    /// STEP, MODEL:STEP, or more recipes [default: everything published]
    #[arg(value_name = "TARGET")]
    pub targets: Vec<PathBuf>,
    #[arg(short, long, value_enum, default_value_t = GraphFormat::Tree)]
    pub format: GraphFormat,
    #[command(flatten)]
    pub load: LoadArgs,
    #[command(flatten)]
    pub consent: ConsentArgs,
    #[command(flatten)]
    pub cache: CacheFolder,
    #[command(flatten)]
    pub remote: RemoteArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum GraphFormat {
    Tree,
    Mermaid,
    Dot,
}

#[derive(Args)]
pub struct LockArgs {
    /// Recipes, or folders of them
    #[arg(required = true, value_name = "RECIPE")]
    pub recipes: Vec<PathBuf>,
    /// Move each branch and tag to where it is now
    #[arg(long, conflicts_with_all = ["offline", "locked"])]
    pub update: bool,
    #[command(flatten)]
    pub load: LoadArgs,
    #[command(flatten)]
    pub consent: ConsentArgs,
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
    /// The digest of the job's description on the remote
    pub spec: String,
    #[command(flatten)]
    pub workers: WorkerArgs,
    #[command(flatten)]
    pub remote: RemoteArgs,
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
    /// For POWER10: int8 weights
    #[arg(long)]
    pub ppc64le: bool,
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
    /// A .npz or .npy file, or a folder of them [default: the step's verify.data, or else its calibration]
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
pub struct SamplesArgs {
    /// The recipe
    pub recipe: PathBuf,
    /// STEP or MODEL:STEP
    pub target: String,
    /// The folder to write to. A step that runs for several models gets a subfolder for each
    #[arg(short, long, value_name = "DIR")]
    pub out: PathBuf,
    /// Write the data of the step's gate [default: its calibration, or else that]
    #[arg(long)]
    pub held_out: bool,
    /// Write at most this many samples
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub samples: Option<u32>,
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
