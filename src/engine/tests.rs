//! Whole builds of small models in a temporary folder, and the graph that they run on.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Barrier;

use parking_lot::Mutex;
use tempfile::TempDir;

use super::events::{Event, Observer};
use super::graph::{Action, ActionGraph, ActionId, ActionKind, Input, Role};
use super::options::{BuildRequest, Options};
use super::{build, plan, schedule};
use crate::onnx::DataType;
use crate::onnx::builder::GraphBuilder;
use crate::recipe::{LoadOptions, Recipe};
use crate::reports::{Report, Status};

const RECIPE: &str = r#"
    models.model = "model.onnx"
    steps.q4 = { op = "nbits", output = "q4.onnx" }
    steps.q4f16 = { op = "fp16", from = "q4", output = "q4f16.onnx" }
    steps.int8 = { op = "int8-dynamic", output = "int8.onnx" }
"#;
const WIDTH: usize = 256;

#[derive(Default)]
struct Warnings(Mutex<Vec<String>>);

impl Observer for Warnings {
    fn notify(&self, event: Event) {
        if let Event::Warning(text) = event {
            self.0.lock().push(text.to_owned());
        }
    }
}

struct Project {
    folder: TempDir,
    options: Options,
    warnings: Warnings,
}

impl Project {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let shape = format!("1,{WIDTH}");
        let mut model = GraphBuilder::new();
        model
            .input("x", DataType::Float, &shape)
            .output("y", DataType::Float, &shape);
        model
            .weight("w", &[WIDTH, WIDTH])
            .node("MatMul", &["x", "w"], &["y"]);
        model.write(&folder.path().join("model.onnx"));
        let options = Options::new(&folder.path().join("cache"));
        Self {
            folder,
            options,
            warnings: Warnings::default(),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn request(&self, recipe: &str) -> BuildRequest {
        std::fs::write(self.path("recipe.toml"), recipe).unwrap();
        let recipe = Recipe::load(&self.path("recipe.toml"), &LoadOptions::default()).unwrap();
        BuildRequest {
            recipe,
            out: self.path("out"),
        }
    }

    fn build(&self, recipe: &str) -> Report {
        build::build(&[self.request(recipe)], &self.options, &self.warnings)
            .unwrap()
            .remove(0)
    }

    /// The files that match a glob, with their content.
    fn files(&self, pattern: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let paths = glob::glob(self.path(pattern).to_str().unwrap())
            .unwrap()
            .flatten();
        paths
            .filter(|path| path.is_file())
            .map(|path| (path.clone(), std::fs::read(path).unwrap()))
            .collect()
    }

    fn delete_outputs(&self) {
        std::fs::remove_dir_all(self.path("out")).unwrap();
    }
}

fn steps(report: &Report, status: Status) -> Vec<&str> {
    let steps = report.steps.iter().filter(|step| step.status == status);
    steps.map(|step| step.step.as_str()).collect()
}

#[test]
fn a_change_builds_its_step_and_those_after_it() {
    let project = Project::new();
    assert_eq!(
        steps(&project.build(RECIPE), Status::Built),
        ["q4", "q4f16", "int8"]
    );
    let again = project.build(RECIPE);
    assert_eq!(steps(&again, Status::Cached), ["q4", "q4f16", "int8"]);
    assert!(again.outputs.iter().all(|output| !output.written));

    let changed = project.build(&RECIPE.replace(r#""nbits""#, r#""nbits", block_size = 64"#));
    assert_eq!(steps(&changed, Status::Built), ["q4", "q4f16"]);
    assert_eq!(changed.steps[0].reason, "block_size changed from 32 to 64");
}

#[test]
fn deleted_outputs_come_back_from_a_cache_without_weights() {
    let project = Project::new();
    project.build(RECIPE);
    let outputs = project.files("out/*");
    let largest_blob = project
        .files("cache/v1/blobs/*/*")
        .into_values()
        .map(|blob| blob.len())
        .max();
    assert!(largest_blob.unwrap() < WIDTH * WIDTH / 2);

    project.delete_outputs();
    assert_eq!(steps(&project.build(RECIPE), Status::Cached).len(), 3);
    assert!(project.files("out/*") == outputs);
}

#[test]
fn a_damaged_blob_builds_only_its_producer() {
    let project = Project::new();
    project.build(RECIPE);
    let outputs = project.files("out/*");
    for (path, blob) in project.files("cache/v1/blobs/*/*") {
        if String::from_utf8_lossy(&blob).contains("MatMulInteger") {
            std::fs::write(path, "damaged").unwrap();
        }
    }
    project.delete_outputs();

    let report = project.build(RECIPE);
    assert_eq!(steps(&report, Status::Built), ["int8"]);
    assert!(report.errors.is_empty() && report.outputs.iter().all(|output| output.written));
    assert_eq!(project.warnings.0.lock().len(), 1);
    assert!(project.files("out/*") == outputs);
}

#[test]
fn a_failure_stops_all_or_only_what_depends_on_it() {
    let recipe = RECIPE.replace(r#""nbits""#, r#""nbits", exclude = ["absent"]"#);
    let mut project = Project::new();
    project.options.jobs = 1;
    let stopped = project.build(&recipe);
    assert_eq!(steps(&stopped, Status::Skipped), ["q4f16", "int8"]);
    assert!(stopped.outputs.is_empty());

    project.options.keep_going = true;
    let kept_going = project.build(&recipe);
    assert_eq!(steps(&kept_going, Status::Failed), ["q4"]);
    assert_eq!(kept_going.errors.len(), 1);
    assert_eq!(
        Vec::from_iter(project.files("out/*").into_keys()),
        [project.path("out/int8.onnx")]
    );
}

#[test]
fn a_dry_run_writes_nothing() {
    let mut project = Project::new();
    project.options.dry_run = true;
    let report = project.build(RECIPE);
    assert_eq!(
        report.steps[1].reason,
        "its input comes from q4, which would run"
    );
    assert!(!project.path("cache").exists() && !project.path("out").exists());
}

#[test]
fn a_model_can_be_another_model_s_result() {
    let project = Project::new();
    project.build(RECIPE);
    let report = project.build(
        r#"
        models = { model = "model.onnx", small = "step://q4/model.onnx" }
        steps.q4 = { op = "nbits", models = ["model"] }
        steps.half = { op = "fp16", models = ["small"], output = "half.onnx" }
        "#,
    );
    assert_eq!(steps(&report, Status::Cached), ["q4", "half"]);
    let outputs = project.files("out/*");
    assert!(outputs[&project.path("out/half.onnx")] == outputs[&project.path("out/q4f16.onnx")]);
}

#[test]
fn a_plan_has_only_what_its_targets_need_and_gates_come_before_readers() {
    let mut project = Project::new();
    project.options.targets = vec!["pack".to_owned()];
    let request = project.request(
        r#"
        models.model = "model.onnx"
        steps.q4 = { op = "nbits", verify = true }
        steps.unwanted = { op = "fp16", output = "half.onnx" }
        steps.pack = { op = "command", run = ["tar"], inputs.m = "step://q4/model.onnx", outputs = ["m.tar"] }
        "#,
    );
    let graph = plan::plan_build(
        std::slice::from_ref(&request),
        &[&request],
        &project.options,
    )
    .unwrap();
    let find = |is_wanted: fn(&ActionKind) -> bool| -> Vec<ActionId> {
        graph
            .ids()
            .filter(|id| is_wanted(&graph.action(*id).kind))
            .collect()
    };
    let pack = find(|kind| matches!(kind, ActionKind::Export(_)))[0];
    let gate = find(|kind| matches!(kind, ActionKind::Gate(_)))[0];
    assert_eq!(find(|kind| matches!(kind, ActionKind::Convert(_))).len(), 1);
    assert!(graph.with_ancestors(pack).any(|id| id == gate));
}

/// A graph of actions that do nothing, each with the indices of its inputs.
fn graph_of(inputs: &[&[usize]]) -> (ActionGraph, Vec<ActionId>) {
    let mut graph = ActionGraph::default();
    let mut ids = Vec::new();
    for own in inputs {
        let own = own
            .iter()
            .map(|input| Input::required(Role::Order, ids[*input]))
            .collect();
        ids.push(graph.add(
            Action {
                recipe: 0,
                kind: ActionKind::Describe,
            },
            own,
        ));
    }
    (graph, ids)
}

#[test]
fn actions_start_after_their_inputs_and_by_priority() {
    let (graph, ids) = graph_of(&[&[], &[], &[0], &[1, 2, 2]]);
    let priorities = [5, 1, 3, 9];
    let order = Mutex::new(Vec::new());
    schedule::run(
        &graph,
        &ids,
        1,
        |id| priorities[id.index()],
        |id, _| order.lock().push(id.index()),
    );
    assert_eq!(order.into_inner(), [0, 2, 1, 3]);
}

#[test]
fn an_action_that_gives_up_its_slot_lets_another_start() {
    let (graph, ids) = graph_of(&[&[], &[]]);
    let both_started = Barrier::new(2);
    let leaders = Mutex::new(0);
    schedule::run(
        &graph,
        &ids,
        1,
        |_| (),
        |_, slot| {
            slot.release();
            if both_started.wait().is_leader() {
                *leaders.lock() += 1;
            }
        },
    );
    assert_eq!(leaders.into_inner(), 1);
}

#[test]
fn actions_that_take_their_slots_back_work_in_turn() {
    let (graph, ids) = graph_of(&[&[], &[], &[], &[]]);
    let all_released = Barrier::new(ids.len());
    let order = Mutex::new(Vec::new());
    schedule::run(
        &graph,
        &ids,
        1,
        |_| (),
        |id, slot| {
            slot.release();
            all_released.wait();
            slot.acquire();
            order.lock().push(id);
            std::thread::yield_now();
            order.lock().push(id);
        },
    );
    let mut order = order.into_inner();
    order.dedup();
    assert_eq!(order.len(), ids.len());
}
