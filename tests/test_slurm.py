"""Steps as jobs on a real Slurm cluster give the bytes of a local build."""

import contextlib
import json
import os
import signal
import subprocess

import numpy as np
import pytest
from onnx import numpy_helper

from support.judge import recipe
from support.models import WIDTH, assert_like_clean_build, blobs, files, layers
from support.project import QBUILD, Build, Project
from support.s3_server import isolated
from support.seq2seq import LINES, save_export
from support.slurm_cluster import NODES, PREFIX, Cluster, until

pytestmark = pytest.mark.integration

SLURM = ["--executor", "slurm", "--remote", "shared"]
ALL = [*SLURM, "--slurm-min-size", "0"]
Q4 = 'steps.q4 = { op = "nbits", output = "{model}.q4.onnx" }'
HALF = 'steps.half = { op = "fp16", from = "q4", output = "{model}.q4f16.onnx" }'

# Since 23.02, Slurm prints an exit code as status:signal.
NEW_SQUEUE = """set -o pipefail; real "$@" | awk '{ print $1, $2, int($3 / 256) ":" $3 % 128 }'"""
# A second cluster takes a database, so this one plays it: only who names it finds the jobs.
FAR_SBATCH = """
for argument; do [[ $argument = --clusters=far || $argument = -Mfar ]] || kept+=("$argument"); done
unset SBATCH_CLUSTERS SLURM_CLUSTERS
echo "$(real "${kept[@]}");far"
"""
FAR_COMMAND = """
[[ $1 = --clusters=far ]] || exit 0
echo "CLUSTER: far"
real "${@:2}"
"""
FAR_SETTINGS = [
    ([], {"SBATCH_CLUSTERS": "far"}),
    ([], {"SLURM_CLUSTERS": "far"}),
    (["--slurm-arg=--clusters=far"], {}),
    (["--slurm-arg=-Mfar"], {}),
]


@pytest.fixture(scope="module")
def started_cluster():
    cluster = Cluster()
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def cluster(started_cluster):
    yield started_cluster
    started_cluster.reset()


@pytest.fixture
def project(tmp_path, cluster):
    # Slurm reads %j in a log's path as the job's number.
    project = Project(tmp_path / "it's 100%j")
    project.env = isolated(project.env) | cluster.env
    return project


@pytest.fixture(params=["wait status", "status:signal"])
def either_exit_code(request, project, cluster):
    if request.param == "status:signal":
        cluster.wrap(project, "squeue", NEW_SQUEUE)


@pytest.fixture
def far(project, cluster):
    for program, script in {"sbatch": FAR_SBATCH, "squeue": FAR_COMMAND, "scancel": FAR_COMMAND}.items():
        cluster.wrap(project, program, script)


def prepare(project, names, *steps):
    for seed in range(len(names)):
        project.save(layers(seed), f"{seed}.onnx")
    models = [f'models.{json.dumps(name)} = "{seed}.onnx"' for seed, name in enumerate(names)]
    project.recipe("\n".join([*models, *steps]))


@contextlib.contextmanager
def building(project, *arguments, signals="--default-signal=HUP"):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell ignores Ctrl-C in what it starts in the background, and children inherit that.
    command = ["env", "--default-signal=INT", signals, QBUILD, "recipe.toml", "--json", *ALL, *arguments]
    with subprocess.Popen(command, cwd=project.folder, env=project.env, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, status=0):
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == status, stderr
    return Build(json.loads(stdout), stderr)


def spoil(project, name):
    model = layers()
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(np.full((WIDTH, WIDTH), np.nan, np.float32), "w1"))
    project.save(model, name)


def states(cluster):
    return sorted(job["state"] for job in cluster.jobs())


def test_a_job_decodes_with_the_other_parts_of_its_model(project, cluster):
    save_export(project)
    step = {"op": "nbits", "method": "gptq", "models": ["decoder"], "calibration": LINES}
    project.recipe(recipe({name: f"export/{name}.onnx" for name in ("encoder", "decoder")}, {"q4": step}))
    assert project.build(*ALL).built == {"decoder:q4"} and states(cluster) == ["COMPLETED"]
    assert_like_clean_build(project)


def test_models_spread_over_the_workers_beyond_the_thread_count(project, cluster):
    prepare(project, "abc", Q4, HALF, 'steps.named = { op = "metadata", from = "q4", output = "{model}.onnx" }')
    cluster.hold()
    with building(project, "-j1") as process:
        assert {job["node"] for job in cluster.running(3)} == NODES
        cluster.release()
        build = finish(process)
    assert len(build.built) == 9 and "warning" not in build.stderr
    jobs = cluster.jobs()
    assert sorted(job["name"] for job in jobs) == [f"qbuild {m}:{step}" for m in "abc" for step in ["half", "q4"]]
    # Without a request, a job gets all of a node's memory.
    assert all(job["state"] == "COMPLETED" and 64 <= int(job["memory"].removesuffix("M")) < 1024 for job in jobs)
    assert_like_clean_build(project)
    project.run("cache", "verify")
    assert project.build(*ALL, "--cache", "empty").built == set()
    assert cluster.jobs() == jobs


def test_a_cancelled_job_is_tried_again(project, cluster):
    prepare(project, "abc", Q4)
    cluster.hold()
    with building(project) as process:
        victim = cluster.running(3)[0]["id"]
        cluster.run("scancel", victim)
        cluster.release()
        assert f"job {victim} ended as CANCELLED" in finish(process).stderr
    assert states(cluster) == ["CANCELLED", *["COMPLETED"] * 3]
    assert_like_clean_build(project)


def test_a_job_whose_process_is_killed_is_tried_again(project, cluster, either_exit_code):
    prepare(project, "abc", Q4)
    cluster.hold()
    with building(project) as process:
        cluster.running(3)
        # A pipe in its ticket's place keeps one job's qbuild waiting until it is killed.
        ticket = next(path for path in project.folder.glob("shared/v1/blobs/*/*") if b'"a:q4"' in path.read_bytes())
        aside = ticket.rename(project.folder / "ticket")
        os.mkfifo(ticket)
        cluster.release()
        victim = until(lambda: cluster.process_with(ticket.name), "the job's process")
        cluster.hold()
        os.kill(victim, signal.SIGKILL)
        aside.replace(ticket)
        cluster.release()
        assert "trying again" in finish(process).stderr
    assert states(cluster) == [*["COMPLETED"] * 3, "FAILED"]
    assert_like_clean_build(project)


def test_a_job_is_tried_three_times_in_all(project, cluster):
    prepare(project, "a", Q4)
    with building(project, "--slurm-arg=--hold") as process:
        for _ in range(3):
            cluster.run("scancel", until(lambda: cluster.jobs("PENDING"), "a job")[0]["id"])
        assert "CANCELLED" in finish(process, status=1).report["errors"][0]
    assert states(cluster) == ["CANCELLED"] * 3 and files(project.out) == {}


def test_calibration_and_budgets_run_as_jobs(project, cluster):
    common = 'op = "nbits", calibration = "samples.npz"'
    prepare(
        project,
        "a",
        'vars.gate = { data = "held_out.npz", max_relative_error = 0.1 }',
        'steps.static = { op = "int8-static", calibration = "samples.npz", output = "static.onnx" }',
        f'steps.gptq = {{ {common}, method = "gptq", output = "gptq.onnx" }}',
        f'steps.sized = {{ {common}, budget = "70 kB", output = "sized.onnx" }}',
        f'steps.gated = {{ {common}, budget = "verify", verify = "{{gate}}", output = "gated.onnx" }}',
    )
    for seed, name in enumerate(["samples.npz", "held_out.npz"]):
        np.savez(project.folder / name, x=np.random.default_rng(seed).normal(size=(16, WIDTH)).astype(np.float32))
    build = project.build(*ALL)
    assert states(cluster) == ["COMPLETED"] * 4
    assert all(job["memory"].endswith("G") or int(job["memory"][:-1]) > 1024 for job in cluster.jobs())
    assert_like_clean_build(project)
    # A job's log is gone once it succeeds, so a budget's choice and the warnings must come back with the result.
    local = project.build("--cache", "local")
    weights = [{step["step"]: step["weights"] for step in each.report["steps"]} for each in (build, local)]
    assert weights[0] == weights[1] and "bits = 8" in weights[0]["sized"]["choice"]
    assert "fewer rows" in local.stderr and "fewer rows" in build.stderr


def test_a_failed_job_shows_its_log_and_is_not_tried_again(project, cluster, either_exit_code):
    prepare(project, "ab", Q4)
    spoil(project, "0.onnx")
    build = project.build(*ALL, "--keep-going", status=1)
    (error,) = build.report["errors"]
    assert "Slurm job" in error and "w1" in error and "NaN" in error
    assert states(cluster) == ["COMPLETED", "FAILED"]
    assert set(files(project.out)) == {"b.q4.onnx"}


def test_ctrl_c_cancels_running_and_waiting_jobs(project, cluster):
    prepare(project, "abcde", Q4)
    # The user's own filters must spare no job.
    project.env |= {"SCANCEL_PARTITION": "other", "SCANCEL_INTERACTIVE": "true"}
    cluster.hold()
    with building(project) as process:
        until(lambda: states(cluster) == ["PENDING", *["RUNNING"] * 4], "a full cluster")
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) in (130, -signal.SIGINT)
    until(lambda: states(cluster) == ["CANCELLED"] * 5, "the jobs to be cancelled")
    assert files(project.out) == {}


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_other_requests_to_stop_cancel_the_jobs_too(project, cluster, stop):
    prepare(project, "a", Q4)
    with building(project, "--slurm-arg=--hold") as process:
        until(cluster.jobs, "the job")
        process.send_signal(stop)
        process.wait(timeout=60)
    assert states(cluster) == ["CANCELLED"]


def test_a_build_under_nohup_outlasts_the_login(project, cluster):
    prepare(project, "a", Q4)
    cluster.hold()
    with building(project, signals="--ignore-signal=HUP") as process:
        cluster.running(1)
        process.send_signal(signal.SIGHUP)
        cluster.release()
        assert finish(process).built == {"a:q4"}


def test_only_large_steps_become_jobs(project, cluster):
    prepare(project, ["small", "large"], Q4)
    project.save(layers(count=8), "1.onnx")
    assert len(project.build(*SLURM, "--slurm-min-size", "1MB").built) == 2
    assert len(project.build(*SLURM, "--force").built) == 2
    project.build(*ALL, "--force", "--dry-run")
    assert [job["name"] for job in cluster.jobs()] == ["qbuild large:q4"]


@pytest.mark.parametrize(
    ("arguments", "env"), [(["--slurm-arg=--mem=300M"], {}), ([], {"SBATCH_MEM_PER_NODE": "300M"})], ids=["flag", "env"]
)
def test_the_user_s_settings_reach_sbatch(project, cluster, arguments, env):
    prepare(project, "a", Q4)
    # A filter for the user's own listings must not hide the job from qbuild.
    project.build(*ALL, "--slurm-arg=--partition=other", *arguments, env=env | {"SQUEUE_PARTITION": "main"})
    assert [(job["memory"], job["partition"], job["node"]) for job in cluster.jobs()] == [("300M", "other", "two")]


def test_names_stay_text(project, cluster):
    names = ["two words", 'it\'s "so"', "100%j %x", "$(touch made); `touch made`"]
    prepare(project, names, Q4)
    assert project.build(*ALL).built == {f"{name}:q4" for name in names}
    assert sorted(job["name"] for job in cluster.jobs()) == sorted(f"qbuild {name}:q4" for name in names)
    assert list(project.folder.rglob("made")) == []
    assert_like_clean_build(project)


def test_a_refused_submission_shows_slurm_s_words(project, cluster):
    prepare(project, "a", Q4)
    assert "invalid partition" in project.build(*ALL, "--slurm-arg=--partition=absent", status=1).report["errors"][0]


def test_without_sbatch_the_error_names_it(project):
    prepare(project, "a", Q4)
    (error,) = project.build(*ALL, env={"PATH": str(project.folder)}, status=1).report["errors"]
    assert "sbatch" in error and "PATH" in error


@pytest.mark.parametrize("arguments", [[], ["--remote", "shared", "--remote-read-only"]], ids=["none", "read-only"])
def test_a_remote_that_can_be_written_is_required(project, arguments):
    prepare(project, "a", Q4)
    assert "--remote" in project.run("recipe.toml", "--executor", "slurm", *arguments, status=2).stderr
    assert blobs(project) == []


def test_steps_run_here_if_the_remote_is_down(project, cluster):
    prepare(project, "a", Q4)
    project.write("shared", "a file in the folder's place")
    assert "not on Slurm" in project.build(*ALL).stderr
    assert cluster.jobs() == []
    assert_like_clean_build(project)


def test_a_damaged_input_on_the_remote_is_sent_again(project, either_exit_code):
    prepare(project, "a", Q4)
    project.build(*ALL)
    weight = max(project.folder.glob("shared/v1/blobs/*/*"), key=lambda path: path.stat().st_size)
    sound = weight.read_bytes()
    weight.write_bytes(sound[::-1])
    assert "warning" in project.build(*ALL, "--force").stderr
    assert weight.read_bytes() == sound
    assert_like_clean_build(project)


@pytest.mark.parametrize(("arguments", "env"), FAR_SETTINGS)
def test_a_job_is_followed_on_the_cluster_that_took_it(project, cluster, far, arguments, env):
    prepare(project, "a", Q4)
    assert "warning" not in project.build(*ALL, *arguments, env=env).stderr
    assert states(cluster) == ["COMPLETED"]


def test_ctrl_c_cancels_jobs_on_the_cluster_that_took_them(project, cluster, far):
    prepare(project, "ab", Q4)
    with building(project, "--slurm-arg=--clusters=far", "--slurm-arg=--hold") as process:
        until(lambda: len(cluster.jobs()) == 2, "the jobs")
        process.send_signal(signal.SIGINT)
        process.wait(timeout=60)
    assert states(cluster) == ["CANCELLED"] * 2


def test_a_job_that_squeue_never_lists_is_cancelled_and_not_submitted_again(project, cluster):
    prepare(project, "a", Q4)
    cluster.wrap(project, "squeue", "true")
    assert "never listed" in project.build(*ALL, "--slurm-arg=--hold", status=1).report["errors"][0]
    assert states(cluster) == ["CANCELLED"]


@pytest.mark.parametrize("answer", ["echo Socket timed out >&2; exit 1", "echo Thank you"], ids=["lost", "garbled"])
def test_a_job_whose_number_never_came_is_cancelled(project, cluster, answer):
    prepare(project, "a", Q4)
    cluster.run("sbatch", "--hold", "--job-name=qbuild a:q4", "--output=/dev/null", "--wrap=true")
    cluster.wrap(project, "sbatch", f'real "$@" >/dev/null; {answer}')
    assert "sbatch" in project.build(*ALL, "--slurm-arg=--hold", status=1).report["errors"][0]
    assert [job["state"] for job in cluster.jobs()] == ["PENDING", "CANCELLED"]


def test_lines_that_a_site_adds_to_sbatch_s_answer_are_passed_over(project, cluster):
    prepare(project, "a", Q4)
    cluster.wrap(project, "sbatch", 'echo Welcome; real "$@"; echo 12 hours are left')
    assert project.build(*ALL).built == {"a:q4"}


def test_a_failure_cancels_the_other_jobs(project, cluster):
    prepare(project, "ab", Q4)
    spoil(project, "0.onnx")
    cluster.wrap(project, "sbatch", 'if [[ $* = *b:q4* ]]; then real --hold "$@"; else real "$@"; fi')
    cluster.hold()
    with building(project) as process:
        until(lambda: len(cluster.jobs()) == 2, "the jobs")
        cluster.release()
        build = finish(process, status=1)
    (error,) = build.report["errors"]
    assert "NaN" in error and build.steps("skipped") == {"b:q4"}
    assert states(cluster) == ["CANCELLED", "FAILED"]


def test_a_job_that_slurm_holds_for_good_is_cancelled(project, cluster):
    prepare(project, "a", Q4)
    cluster.wrap(project, "squeue", 'real "$@" | sed s/PENDING/RESV_DEL_HOLD/')
    with building(project, "--slurm-arg=--hold") as process:
        assert "RESV_DEL_HOLD" in finish(process, status=1).report["errors"][0]
    assert states(cluster) == ["CANCELLED"] * 3


@pytest.mark.parametrize(
    ("arguments", "env"),
    [
        (["--slurm-arg=--mem-per-cpu=300M"], {}),
        (["--slurm-arg=--mem-per-cpu", "--slurm-arg=300M"], {}),
        ([], {"SBATCH_MEM_PER_CPU": "300M", "SBATCH_MEM_PER_NODE": ""}),
    ],
)
def test_any_request_for_memory_replaces_qbuild_s(project, cluster, arguments, env):
    prepare(project, "a", Q4)
    project.build(*ALL, *arguments, env=env)
    assert [job["memory"] for job in cluster.jobs()] == ["300M"]


def test_a_job_out_of_memory_gets_more_unless_the_user_chose_how_much(project, cluster):
    prepare(project, "a", Q4)
    cluster.wrap(project, "squeue", 'real "$@" | sed s/COMPLETED/OUT_OF_MEMORY/')
    assert "more memory" in project.build(*ALL, "--slurm-arg=--mem=100M", status=1).report["errors"][0]
    project.build(*ALL, "--force", status=1)
    chosen, first, second, _ = (job["memory"] for job in cluster.jobs())
    assert chosen == "100M" and int(second[:-1]) == 2 * int(first[:-1])


@pytest.mark.parametrize(
    ("arguments", "env"),
    [
        ([], {"SBATCH_EXPORT": "NONE"}),
        ([], {"SBATCH_EXPORT": "AWS_SESSION_TOKEN=hush0token"}),
        (["--slurm-arg=--export=NONE"], {}),
        (["--slurm-arg=--export", "--slurm-arg=EDITOR=ed"], {}),
    ],
)
def test_a_job_gets_what_it_needs_however_little_is_exported(project, cluster, arguments, env):
    prepare(project, "a", 'steps.s = { op = "int8-static", calibration = "samples.npz", output = "s.onnx" }')
    np.savez(project.folder / "samples.npz", x=np.ones((4, WIDTH), np.float32))
    cluster.wrap(project, "sbatch", 'echo "$@" >arguments; real "$@"')
    needed = {"AWS_SECRET_ACCESS_KEY": "hush,secret", "no_proxy": "*"}
    assert project.build(*ALL, *arguments, env=env | needed | {"UNRELATED": "1"}).built == {"a:s"}
    (job,) = cluster.jobs()
    exported = cluster.environment_of(job)
    assert needed.items() <= exported.items() and "UNRELATED" not in exported
    assert "hush" not in (project.folder / "arguments").read_text()


def test_settings_for_the_user_s_own_scripts_change_neither_the_job_nor_its_log(project, cluster):
    prepare(project, "a", Q4)
    spoil(project, "0.onnx")
    env = {"SBATCH_ARRAY_INX": "0-2", "SBATCH_WAIT": "1", "SBATCH_CLUSTERS": "", "SQUEUE_FORMAT2": "Name"}
    env |= {"SBATCH_INPUT": "absent", "SBATCH_OUTPUT": "own.out", "SBATCH_ERROR": "own.err"}
    build = project.build(*ALL, "--slurm-arg=--quiet", "--slurm-arg=--wait", env=env, status=1)
    assert "NaN" in build.report["errors"][0]
    assert states(cluster) == ["FAILED"] and list(project.folder.glob("own.*")) == []


def test_an_array_is_refused(project, cluster):
    prepare(project, "a", Q4)
    assert "one job" in project.build(*ALL, "--slurm-arg=--array=0-2", status=1).report["errors"][0]
    assert cluster.jobs() == []


def test_a_log_is_found_under_a_backslash_or_where_the_user_sent_it(project):
    prepare(project, "a", Q4)
    spoil(project, "0.onnx")
    assert "NaN" in project.build(*ALL, "--cache", "back\\slash", status=1).report["errors"][0]
    log = project.folder.parent / "own.log"
    assert "--slurm-arg" in project.build(*ALL, f"--slurm-arg=--error={log}", status=1).report["errors"][0]
    assert "NaN" in log.read_text()


def test_it_submits_from_inside_a_job(project, cluster):
    prepare(project, "a", Q4)
    script = project.write("outer", '#!/bin/sh\nexport SLURM_HOSTFILE=hosts\nexec "$@"\n')
    project.write("hosts", "one\ntwo\n")
    outer = ["--wait", "--nodes=2", "--ntasks-per-node=1", "--mem-per-cpu=200M", "--output=/dev/null"]
    # A job is in the cluster's namespaces already, and needs no wrappers.
    command = [script, "env", f"PATH={PREFIX}/bin:{os.environ['PATH']}", QBUILD, "recipe.toml", *ALL]
    cluster.run("sbatch", *outer, f"--chdir={project.folder}", *command)
    assert states(cluster) == ["COMPLETED"] * 2
    assert_like_clean_build(project)


@pytest.mark.parametrize(
    ("ending", "status", "built"), [("cp input.onnx output.onnx", 0, {"a:q4", "a:slow"}), ("false", 1, set())]
)
def test_a_step_that_falls_back_to_this_machine_waits_for_a_free_slot(project, cluster, ending, status, built):
    # If the command in the only slot fails, a step that has waited for it never starts.
    wait = f'touch "$0/started"; until [ -e "$0/go" ]; do sleep 0.05; done; {ending}'
    run = json.dumps(["sh", "-c", wait, str(project.folder)])
    prepare(project, "a", Q4, f'steps.slow = {{ op = "command", run = {run}, output = "slow.onnx" }}')
    cluster.hold()
    with building(project, "-j1") as process:
        try:
            cluster.running(1)
            until((project.folder / "started").exists, "the command")
            (project.folder / "shared").rename(project.folder / "gone")
            project.write("shared", "a file in the folder's place")
            cluster.release()
            assert any("not on Slurm" in line for line in process.stderr)
        finally:
            project.write("go", "")
        assert finish(process, status).built == built
