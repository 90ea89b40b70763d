"""Bad results that a simple comparison would pass, and good ones that it would fail."""

import numpy as np
import pytest

from support.calibration import one_step, save_feeds, verdict
from support.graphs import case, matrix, normal

TWO = "(M x) => (M first, M second)"
HEADS = "first = MatMul(x, w) second = Tanh(x)"


def judge(project, source, result, *arguments, status, **limits):
    """A command hands back `result` for `source`, and a gate judges it."""
    project.save(source.model)
    project.save(result.model, "new.onnx")
    save_feeds(project.folder / "samples", [source.feeds])
    command = {"run": ["cp", "new.onnx", "output.onnx"], "inputs": {"new.onnx": "new.onnx"}}
    one_step(project, op="command", verify={"data": "samples"} | (limits or {"min_cosine": 0.99}), **command)
    build = project.build(*arguments, status=status)
    assert (project.out / "result.onnx").exists() == (status == 0)
    return build


def test_a_crash_fails_the_step_with_its_cause(project):
    # ONNX Runtime 1.32 dies as it fuses this Transpose into the MatMul.
    crashing = case(
        "h = Cast<to=10>(x) s = Sin(h) t = Transpose<perm=[1,0,2]>(s) c = Cast<to=1>(t) y = MatMul(c, v)",
        "(float[n,1,9] x) => (float[1,n,1] y)",
        x=normal(4, 1, 9),
        v=normal(9, 1),
    )
    project.save(crashing.model)
    one_step(project, op="copy", verify=True)
    (step,) = project.build(status=1).report["steps"]
    assert step["status"] == "failed" and "ONNX Runtime crashed while loading" in step["reason"]
    assert "SIGSEGV" in step["reason"]


def test_a_hang_fails_the_step(project):
    endless = case(
        "y = Loop(, yes, x) <body = l(int64 n, bool go, M v) => (bool on, M a) { on = Identity(go) a = Neg(v) }>",
        yes=True,
    )
    build = judge(project, case("y = Neg(x)"), endless, "--model-timeout=3s", status=1)
    assert "still running the model after 3 s" in build.stderr


def test_a_lost_output_fails(project):
    build = judge(project, case(HEADS, TWO), case(HEADS, "(M x) => (M first)"), status=1)
    assert "`second`" in build.stderr


def test_swapped_outputs_fail(project):
    judge(
        project,
        case(HEADS, TWO),
        case("second = MatMul(x, w) first = Tanh(x)", "(M x) => (M second, M first)"),
        status=1,
    )


def test_inputs_and_outputs_in_another_order_pass(project):
    body = "first = Sub(x, z) second = Tanh(x)"
    source = case(body, "(M x, M z) => (M first, M second)")
    judge(project, source, case(body, "(M z, M x) => (M second, M first)"), status=0)


def test_ruined_scores_are_not_hidden_by_boxes(project):
    scales = np.float32([300] * 4 + [1] * 60)
    body = "s = Sigmoid(x) y = Mul(s, scales)"
    build = judge(project, case(body, scales=scales), case(body, scales=scales * (scales > 1)), status=1)
    assert "entries 4 to 63 of axis 1" in build.stderr


@pytest.mark.parametrize(("spoiled", "status"), [(slice(3, 8), 0), (slice(0, 3), 1)], ids=["padding", "tokens"])
def test_padding_does_not_count(project, spoiled, status):
    def scaled(factors):
        io = "(float[1,n,64] x, int64[1,n] attention_mask) => (float[1,n,64] y)"
        mask = [[1] * 3 + [0] * 5]
        return case("y = Mul(x, factors)", io, x=normal(1, 8, 64), attention_mask=mask, factors=factors)

    factors = np.float32([1] * 3 + [5] * 5).reshape(8, 1)
    changed = factors.copy()
    changed[spoiled] = 0
    judge(project, scaled(factors), scaled(changed), status=status)


def test_a_decoder_is_run_with_its_own_past(project):
    def decoder(factor):
        return case(
            """e = Gather(w, input_ids) p = Mul(past_key_values_0, factor) present_0 = Concat<axis=1>(p, e)
            m = ReduceMean<axes=[1]>(present_0) logits = Add(e, m)""",
            """(int64[1,n] input_ids, float[1,old,64] past_key_values_0)
            => (float[1,n,64] logits, float[1,all,64] present_0)""",
            input_ids=[[1, 2, 3]],
            past_key_values_0=np.zeros((1, 0, 64), np.float32),
            factor=factor,
        )

    judge(project, decoder(1.0), decoder(-5.0), status=1, min_cosine=0.99, outputs=["logits"])


@pytest.mark.parametrize("last", ["y = LayerNormalization(s, b)", "y = MatMul(s, small)"])
def test_an_overflow_that_the_cpu_provider_hides_fails(project, last):
    built = case(f"h = MatMul(x, w) s = MatMul(h, w) {last}", w=matrix(64, 64) * 400, small=matrix(64, 64) / 400)
    project.save(built.model)
    save_feeds(project.folder / "samples", [built.feeds])
    gate = {"data": "samples", "min_cosine": 0.99}
    one_step(project, op="fp16", verify=gate)
    assert verdict(project.build(status=1))["outputs"][0]["is_broken"]
    one_step(project, op="fp16", verify=gate, calibration="samples")
    assert verdict(project.build())["passed"]


def test_max_latency_limits_the_ratio_to_the_source(project):
    def repeated(count):
        body = " ".join(f"h{i + 1} = MatMul(h{i}, eye)" for i in range(count))
        return case(
            f"h0 = Relu(x) {body} y = Relu(h{count})",
            "(float[256,256] x) => (float[256,256] y)",
            eye=np.eye(256, dtype=np.float32),
        )

    # The work differs a hundredfold, so no load on the machine turns the verdict.
    build = judge(project, repeated(1), repeated(100), status=1, max_latency=2.0)
    latency = build.report["steps"][0]["latency"]
    assert latency["ratio_low"] <= latency["ratio"] <= latency["ratio_high"]
    assert "times as long as fp32" in build.stderr
    judge(project, repeated(100), repeated(1), status=0, max_latency=2.0)


def test_the_table_and_the_reports_show_and_mark_the_limited_figure(project):
    project.save(case("y = MatMul(x, w)").model)
    save_feeds(project.folder / "samples", [{"x": normal(8, 64)}])
    one_step(project, op="nbits", verify={"data": "samples", "max_kl": 1e-9, "min_cosine": 0.5})
    header, row = project.run("recipe.toml", status=1).stdout.splitlines()[:2]
    assert "KL" in header.split() and "top-1" not in header and row.count("✗") == 1
    project.run("recipe.toml", "--report=report.md", status=1)
    titles, _, cells = (line.split(" | ") for line in (project.folder / "report.md").read_text().splitlines()[2:5])
    assert [title for title, cell in zip(titles, cells, strict=True) if "✗" in cell] == ["KL"]


def test_the_page_plots_time_and_lists_warnings(project):
    kernel = normal(64, 64, 3, scale=0.07)
    built = case("y = Conv(x, k)", "(float[1,64,16] x) => (float[1,64,14] y)", k=kernel)
    project.save(built.model)
    save_feeds(project.folder / "samples", [built.feeds])
    one_step(project, op="nbits", verify={"data": "samples"})
    project.run("recipe.toml", "--latency", "--report=report.html")
    page = (project.folder / "report.html").read_text()
    assert "Size against error" in page and "Time against error" in page
    assert "<li>result.onnx: it has 100% of its source's size" in page
