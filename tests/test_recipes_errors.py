"""A bad recipe is refused with its line, a caret and a way out."""

import pytest

from support.models import layers, run_in_one_gib

HEAD = '[models]\nmodel = "model.onnx"\n[steps.q4]\nop = "nbits"\noutput = "a.onnx"\n'


def snippet(message, number, line, marked, advice=None, name="recipe.toml"):
    column = line.rindex(marked)
    lines = [f"error: {message}", f" --> {name}:{number}:{column + 1}", "  |", f"{number} | {line}"]
    lines.append(f"  | {' ' * column}{'^' * len(marked)}")
    return "\n".join(lines + (["  |", f"  = help: {advice}"] if advice else [])) + "\n"


def error_of(project, *arguments):
    done = project.run("recipe.toml", *arguments, status=2)
    assert done.stdout == "" or "skipped" in done.stdout
    assert not project.out.exists()
    return done.stderr


@pytest.fixture
def project(project):
    project.save(layers())
    return project


def test_error_in_full(project):
    project.recipe(HEAD + "blocksize = 64\n")
    assert error_of(project).splitlines() == [
        "error: unknown key `blocksize` in a `nbits` step",
        " --> recipe.toml:6:1",
        "  |",
        "6 | blocksize = 64",
        "  | ^^^^^^^^^",
        "  |",
        "  = help: did you mean `block_size`?",
    ]


@pytest.mark.parametrize(
    ("line", "marked", "message", "advice"),
    [
        ("bits = 3", "3", "bad `bits`: expected 4 or 8", None),
        ('bits = "4"', '"4"', 'bad `bits`: invalid type: string "4", expected a whole number', None),
        ('only = "w0"', '"w0"', 'bad `only`: invalid type: string "w0", expected a list', None),
        ("for.model.bits = 5", "5", "bad `bits`: expected 4 or 8", None),
        ("for.modle.bits = 8", "modle", "unknown model `modle`", "did you mean `model`?"),
        ('models = ["modèle"]', '"modèle"', "unknown model `modèle`", "did you mean `model`?"),
        ('for.model.op = "nbit"', '"nbit"', "unknown op `nbit`", "did you mean `nbits`?"),
        ('from = "q44"', '"q44"', "unknown step `q44`", "did you mean `q4`?"),
        ('from = "q4"', '"q4"', "steps form a cycle: q4 -> q4", None),
        ('external_data = "yes"', '"yes"', 'expected "auto", true or false, found the string "yes"', None),
        ("chunk_size = 0", "0", 'expected a size such as "2 GB", found 0', None),
        ('data_file = "{modle}"', '"{modle}"', "unknown variable `modle`", "did you mean `{model}`?"),
        ('data_file = "{a"', '"{a"', "this string has an unmatched brace", "write `{{` or `}}` for a literal one"),
        ('op = "fp16"', "op", "invalid TOML: duplicate key", None),
        ("[step.more]", "step", "unknown key `step` in a recipe", "did you mean `steps`?"),
        ("[steps.more]", "more", "the step `more` has no `op`", "expected one of"),
    ],
)
def test_fault_on_one_line(project, line, marked, message, advice):
    project.recipe(f"{HEAD}{line}\n")
    expected, stderr = snippet(message, 6, line, marked, advice), error_of(project)
    # The list of ops grows.
    assert stderr.startswith(expected.rstrip()) if advice == "expected one of" else stderr == expected


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_caret_on_the_first_line(project, mark, newline):
    (project.folder / "recipe.toml").write_text(f"{mark}version = 2\n{HEAD}", encoding="utf-8", newline=newline)
    advice = "a recipe of a later version needs a newer qbuild"
    assert error_of(project) == snippet("expected version 1, found 2", 1, "version = 2", "2", advice)


def test_missing_model(project):
    project.recipe(HEAD.replace("model.onnx", "absent.onnx"))
    advice = "a relative path starts at the recipe's folder or, after `--set`, at the working directory"
    expected = snippet("absent.onnx does not exist", 2, 'model = "absent.onnx"', '"absent.onnx"', advice)
    assert error_of(project) == expected


def test_cycle_of_steps(project):
    project.recipe(HEAD + 'from = "half"\n[steps.half]\nop = "fp16"\nfrom = "q4"\n')
    assert error_of(project) == snippet("steps form a cycle: q4 -> half -> q4", 6, 'from = "half"', '"half"')


def test_cycle_of_includes(project):
    project.recipe('include = ["base.toml"]\n')
    line = 'include = ["recipe.toml"]'
    project.write("base.toml", line + "\n")
    message = "includes form a cycle: recipe.toml -> base.toml -> recipe.toml"
    assert error_of(project) == snippet(message, 1, line, '"recipe.toml"', name="base.toml")


def test_fault_in_an_included_file_points_there(project):
    project.recipe('include = ["base.toml"]\n')
    project.write("base.toml", HEAD + "bits = 3\n")
    assert error_of(project) == snippet("bad `bits`: expected 4 or 8", 6, "bits = 3", "3", name="base.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "recipe.toml has no models"),
        ('[models]\nmodel = "model.onnx"', "the recipe publishes nothing"),
        ('include = ["std:sherpa-onnx"]', "did you mean `std:sherpa`?"),
        ('include = ["absent.toml"]', "cannot read the recipe absent.toml"),
        ('[models]\nmodel = "C:\\models\\a.onnx"', "write paths with `/`, or between single quotes"),
        ('vars = { a = "{b}", b = "{a}" }\nmodels.model = "{a}"', "a cycle, or nest too deep: a -> b -> a"),
        ("vars.model = 1", "`model` is a variable that each step defines itself"),
        ('vars.list = [1]\nmodels.model = "a{list}"', "`list` is a list or table"),
        (HEAD.replace("model.onnx", "."), "is a folder"),
        (HEAD.replace("model.onnx", "hf://owner/repo"), "expected hf://OWNER/REPO[@REVISION]/PATH"),
        (HEAD.replace("model.onnx", "hf://owner/repo/../a.onnx"), "expected hf://OWNER/REPO[@REVISION]/PATH"),
        (HEAD + 'models = []\n[steps.b]\nop = "copy"\nfrom = "q4"\nmodels = ["model"]', "`q4` does not run for"),
    ],
)
def test_refusal(project, text, message):
    project.recipe(text)
    assert message in error_of(project)


def test_set_of_an_unknown_variable(project):
    project.recipe("vars.source = 1\n" + HEAD)
    stderr = error_of(project, "--set=sorce=2")
    assert "`--set sorce` names no variable" in stderr and "did you mean `source`?" in stderr


def test_bad_value_from_set_is_blamed_on_set(project):
    project.recipe("vars.bits = 4\n" + HEAD + 'bits = "{bits}"')
    assert "--set" in error_of(project, "--set=bits=3")


def multiplying(first, pattern, levels):
    lines = [f"vars.v{level + 1} = {pattern.replace('@', f'{{v{level}}}')}" for level in range(levels)]
    return "\n".join([f"vars.v0 = {first}", *lines, HEAD, f'only = "{{v{levels}}}"'])


LIMITS = {
    "size": (lambda: "#" * (16 << 20) + "\n", "too large for a recipe"),
    "nested lists": (lambda: "vars.a = " + "[" * 50_000 + "]" * 50_000, "invalid TOML"),
    "nested keys": (lambda: "vars" + ".a" * 50_000 + " = 1", "invalid TOML"),
    "nested variables": (lambda: multiplying('"a"', '"@"', 40), "nest too deep"),
    "growing text": (lambda: multiplying('"a"', '"@@@@"', 25), "more than 1 MiB"),
    "growing lists": (lambda: multiplying(str([1] * 2000), str(["@"] * 10), 8), "more than 1 MiB"),
    "includes": (lambda: f"include = {['empty.toml'] * 300}", "at most 256 files"),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_limit(project, limit):
    text, message = LIMITS[limit]
    project.write("empty.toml", "")
    project.recipe(text())
    done = run_in_one_gib(project)
    assert done.returncode == 2, done.stderr[:500]
    assert message in done.stderr


GIT_SPELLINGS = [".git", "a/.git/config", "./.GIT/x", ".git./x", ".git . /x", "GIT~1/x", ".git::$INDEX_ALLOCATION/x"]


@pytest.mark.parametrize("name", [*GIT_SPELLINGS, ".g\u200cit/x", "\ufeff.git/x"])
def test_reserved_name(project, name):
    project.recipe(f'files."{name}" = "model.onnx"')
    assert "is reserved for git's own files" in error_of(project)


@pytest.mark.parametrize(
    "line",
    [
        'steps.a = { op = "copy", output = ".git/config" }',
        'steps.".git" = { op = "copy", output = "{step}/config" }',
        'steps.a = { op = "copy", output = "a.onnx", data_file = ".git/config" }',
        'vars.a = "git"\nfiles.".{a}/config" = "model.onnx"',
        'publish.companions = [".git/config"]',
        'publish.checksums = ".git/config"',
    ],
)
def test_no_kind_of_output_has_a_reserved_name(project, line):
    project.recipe('models.model = "model.onnx"\n' + line)
    assert "is reserved for" in error_of(project)


def test_names_that_only_resemble_reserved_ones(project):
    names = [".gitattributes", ".github/a", "a.git/b", "git", ".cache/other", "a/.cache/huggingface", "qbuild"]
    project.recipe("".join(f'files."{name}" = "model.onnx"\n' for name in names))
    project.build()
    assert [name for name in names if not (project.out / name).is_file()] == []
