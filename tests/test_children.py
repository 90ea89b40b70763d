"""The programs that qbuild starts: how they end, what they show while they run, and what they leave on disk."""

import fcntl
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import termios
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support.git import include
from support.models import layers
from support.project import QBUILD, ROOT, Project
from support.rules import require_marker
from support.slurm_cluster import until

NEW_SESSION = "import os; os.setsid(); open('detached', 'w'); os.execlp('sleep', 'sleep', '600')"
# One child in the background, one whose parent has gone, one in a session of its own, and the program itself.
FAMILY = f"""
sleep 600 & echo $! >> $HERE/ids
(sleep 600 & echo $! >> $HERE/ids)
(cd $HERE; exec '{sys.executable}' -S -c "{NEW_SESSION}") > /dev/null 2>&1 & echo $! >> $HERE/ids
until [ -e $HERE/detached ]; do sleep 0.01; done
echo $$ >> $HERE/ids
touch $HERE/ready
wait
"""
# Once the program has ended, one that has left its group is known only by where it prints.
PRINTING_FAMILY = FAMILY.replace(" > /dev/null 2>&1", "")
WAIT = "until [ -e $HERE/go ]; do sleep 0.05; done"
SECRET = "made-up-token"


def program(project, name, script):
    project.write(name, f"#!/bin/sh\nHERE='{project.folder}'\n{script}\n").chmod(0o755)


def command(project, script):
    program(project, "script", f"touch result\n{script}")
    step = 'op = "command", run = ["./script"], inputs.script = "script", outputs = ["result"], pass_env = ["TOKEN"]'
    project.recipe(f'files.result = "step://make/result"\nsteps.make = {{ {step} }}')
    project.env |= {"TOKEN": SECRET, "TERM": "xterm"}


def survivors(project):
    require_marker("linux")
    found = []
    for number in (project.folder / "ids").read_text().split():
        with suppress(OSError):
            if "State:\tZ" not in Path(f"/proc/{number}/status").read_text():
                found.append(number)
    return found


def await_file(project, name):
    until((project.folder / name).exists, f"the file {name}")


def qbuild_id(project):
    """From the shell that started it, which may be slower than the build."""
    file = project.folder / "qbuild.id"
    until(lambda: file.exists() and file.read_text(), "the id of qbuild")
    return int(file.read_text())


def await_no_survivors(project):
    until(lambda: not survivors(project), "the children to end")


class Running:
    """A build, with the terminal or the pipe that it writes its messages to."""

    def __init__(self, process, screen):
        self.process, self.screen, self.shown = process, screen, b""

    def read_until(self, text):
        while text.encode() not in self.shown:
            assert select.select([self.screen], [], [], 60)[0], self.shown
            read = os.read(self.screen, 1 << 16)
            assert read, self.shown
            self.shown += read


@contextmanager
def running(project, *arguments, at_terminal=False, prefix=(), binary=QBUILD):
    screen, theirs = pty.openpty() if at_terminal else os.pipe()

    def start_session():
        os.setsid()
        if at_terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        # A shell starts background jobs with Ctrl-C ignored.
        for stop in (signal.SIGINT, signal.SIGHUP):
            signal.signal(stop, signal.SIG_DFL)

    words = [*prefix, binary, "recipe.toml", *arguments]
    streams = {"stdin": theirs if at_terminal else subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": theirs}
    with subprocess.Popen(words, cwd=project.folder, env=project.env, preexec_fn=start_session, **streams) as process:
        os.close(theirs)
        try:
            yield Running(process, screen)
        finally:
            process.kill()
            os.close(screen)


@pytest.mark.linux
@pytest.mark.parametrize("at_terminal", [False, True], ids=["log", "terminal"])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_command_and_its_children_end_with_qbuild(project, stop, at_terminal):
    command(project, FAMILY)
    # The shell stays, so that the terminal does not hang up when qbuild ends.
    shell = ["sh", "-c", 'env --default-signal=INT "$@" & echo $! > qbuild.id; wait $!; echo $?; read line', "-"]
    with running(project, at_terminal=at_terminal, prefix=shell) as build:
        await_file(project, "ready")
        assert len(survivors(project)) == 4
        os.kill(qbuild_id(project), stop)
        assert int(build.process.stdout.readline()) == 128 + stop
        await_no_survivors(project)


@pytest.mark.linux
@pytest.mark.parametrize("binary", [QBUILD, ROOT / "target/release/examples/library"], ids=["command", "library"])
def test_children_end_when_the_whole_group_is_killed(project, binary):
    command(project, FAMILY)
    with running(project, binary=binary) as build:
        await_file(project, "ready")
        # No signal that ends a program has a handler.
        status = dict(line.split(":", 1) for line in Path(f"/proc/{build.process.pid}/status").read_text().splitlines())
        assert not any(int(status["SigCgt"], 16) >> (stop - 1) & 1 for stop in (1, 2, 15))
        os.killpg(build.process.pid, signal.SIGKILL)
        await_no_survivors(project)


@pytest.mark.linux
def test_a_command_may_clean_up_and_is_killed_if_it_goes_on(project):
    loop = "echo $$ > $HERE/ids; touch $HERE/ready; while :; do sleep 0.05; done"
    command(project, f"trap 'echo cleaning up; echo once >> $HERE/cleaned' TERM; {loop}")
    with running(project) as build:
        await_file(project, "ready")
        build.process.terminate()
        await_no_survivors(project)
    assert (project.folder / "cleaned").read_text() == "once\n"


@pytest.mark.linux
def test_ctrl_c_reaches_a_command(project):
    # On a busy machine, the SIGTERM that follows must not come first.
    command(project, f"trap '' TERM; trap ': > $HERE/interrupted; exit' INT\n{PRINTING_FAMILY}")
    with running(project, at_terminal=True, prefix=["env", "--ignore-signal=HUP"]) as build:
        await_file(project, "ready")
        os.write(build.screen, b"\x03")
        assert build.process.wait(60) == -signal.SIGINT
        await_no_survivors(project)
    assert (project.folder / "interrupted").exists()


def test_a_build_under_nohup_survives_a_hangup(project):
    command(project, f"touch $HERE/ready; {WAIT}")
    with running(project, prefix=["nohup"]) as build:
        await_file(project, "ready")
        build.process.send_signal(signal.SIGHUP)
        project.write("go", "")
        assert build.process.wait(60) == 0


@pytest.mark.linux
def test_what_a_command_leaves_running_is_ended(project):
    command(project, PRINTING_FAMILY.replace("wait", "sleep 600 > /dev/null 2>&1 & echo $! >> $HERE/ids"))
    assert project.build().built == {":make"}
    await_no_survivors(project)


@pytest.mark.linux
@pytest.mark.parametrize("at_terminal", [False, True], ids=["log", "terminal"])
def test_only_the_descendants_of_a_command_end(project, at_terminal):
    """The other build has the same parent, group, session and stderr."""
    other = Project(project.folder / "other")
    command(other, f"touch $HERE/ready; {WAIT}")
    command(project, FAMILY)
    both = '(cd other; "$@" > /dev/null; echo $?) & "$@" & echo $! > qbuild.id; wait'
    with running(project, at_terminal=at_terminal, prefix=["sh", "-c", both, "-"]) as build:
        await_file(other, "ready")
        await_file(project, "ready")
        os.kill(qbuild_id(project), signal.SIGKILL)
        await_no_survivors(project)
        other.write("go", "")
        assert build.process.stdout.readline() == b"0\n"


@pytest.mark.linux
def test_what_a_command_starts_as_it_ends_is_ended_too(project):
    late = "sleep 600 > /dev/null 2>&1 & echo $! >> $HERE/ids; : > $HERE/cleaned; exit"
    command(project, f"trap '{late}' TERM; touch $HERE/ready; {WAIT}")
    with running(project) as build:
        await_file(project, "ready")
        build.process.kill()
        await_file(project, "cleaned")
        await_no_survivors(project)


def start_with(project, tool, script):
    """Writes a recipe whose build first runs `tool`, which is a stand-in with this script."""
    if tool == "command":
        return command(project, script)
    program(project, f"bin/{tool}", script)
    project.env["PATH"] = f"{project.folder / 'bin'}:{project.env['PATH']}"
    if tool == "git":
        return project.recipe(include())
    project.env = {name: text for name, text in project.env.items() if name not in ("VIRTUAL_ENV", "ORT_DYLIB_PATH")}
    project.save(layers())
    return project.recipe('models.m = "model.onnx"\nsteps.q = { op = "nbits", output = "q.onnx", verify = {} }')


@pytest.mark.linux
@pytest.mark.parametrize("tool", ["git", "python3"])
def test_git_and_pip_end_with_qbuild(project, tool):
    start_with(project, tool, f'[ "$1 $#" = "-c 2" ] && echo /absent && exit\n{FAMILY}')
    with running(project) as build:
        await_file(project, "ready")
        build.process.kill()
        await_no_survivors(project)


@pytest.mark.parametrize("tool", ["git", "command"])
def test_a_child_can_ask_for_a_password(project, tool):
    start_with(project, tool, 'echo Password: > /dev/tty; read word < /dev/tty; echo "got $word" >&2; exit 1')
    with running(project, at_terminal=True) as build:
        build.read_until("Password:")
        os.write(build.screen, b"sesame\n")
        build.read_until("got sesame")


def test_a_log_gets_the_lines_of_a_long_command_as_it_runs(project):
    halves = f"printf 'key {SECRET[:6]}'; sleep 0.2; echo {SECRET[6:]}"
    noise = r"printf 'bad \377\007\033[2J\033]0;x\n' >&2; printf '\r10%%\r20%%' >&2"
    command(project, f"echo first; {halves}; {noise}; {WAIT}; printf last")
    with running(project, "--json") as build:
        build.read_until("make | 20%\n")
        project.write("go", "")
        build.read_until("make | last\n")
        assert json.load(build.process.stdout)["errors"] == []
    log = build.shown.decode()
    assert "make | first\n" in log and "make | key ***\n" in log and "make | bad \ufffd" in log
    assert all(line.isprintable() for line in log.split("\n")) and "10%" not in log and SECRET[:6] not in log


def test_a_terminal_shows_the_latest_line(project):
    command(project, f"seq 1000; echo latest $TOKEN; {WAIT}")
    with running(project, at_terminal=True) as build:
        build.read_until("make | latest ***")
    assert b"make | 999" not in build.shown


def test_python_shows_its_lines_without_a_flush(project):
    command(project, f"""{sys.executable} -c 'import signal; print("exporting"); signal.pause()'""")
    with running(project) as build:
        build.read_until("make | exporting\n")


def test_a_quiet_build_shows_nothing(project):
    command(project, "echo said; sleep 2.5")
    done = project.run("recipe.toml", "-q")
    assert done.stdout + done.stderr == ""


@pytest.fixture
def open_project():
    """In a folder that any user can reach, with a copy of qbuild."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        shutil.copy(QBUILD, Path(folder, "qbuild"))
        yield Project(folder)


def as_user(project, *arguments):
    """Runs qbuild as a user whom permissions bind."""
    user = {"user": 65534, "group": 65534, "extra_groups": []} if os.getuid() == 0 else {}
    options = {"cwd": project.folder, "env": project.env, "capture_output": True, "text": True, "timeout": 300}
    return subprocess.run(["./qbuild", *arguments], **options, **user)


LOCKED = """
mkdir -p $HERE/outside read-only/unreadable/deep
echo kept > $HERE/outside/file
chmod 555 $HERE/outside
head -c 100000 /dev/zero > read-only/unreadable/deep/file
ln -s $HERE/outside read-only/link
ln $HERE/outside/file read-only/twin
chmod 0 read-only/unreadable/deep read-only/unreadable
chmod 555 read-only . ..
"""


@pytest.mark.parametrize("cleaner", ["success", "failure", "next build", "gc"])
def test_scratch_goes_whatever_its_permissions(open_project, cleaner):
    project = open_project
    ending, status = {"success": ("", 0), "failure": ("exit 1", 1)}.get(cleaner, ("kill -9 $PPID", -9))
    command(project, LOCKED + ending)
    assert as_user(project, "recipe.toml").returncode == status
    if cleaner == "next build":
        command(project, "")
        assert as_user(project, "recipe.toml").returncode == 0
    if cleaner == "gc":
        assert 100_000 < json.loads(as_user(project, "cache", "gc", "--json").stdout)["freed_bytes"] < 110_000
    assert list((project.cache / "v1/tmp").iterdir()) == []
    outside = project.folder / "outside"
    assert (outside.stat().st_mode & 0o777, (outside / "file").read_text()) == (0o555, "kept\n")
