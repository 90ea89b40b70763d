"""A real Slurm controller and two workers, in namespaces of their own so that nothing else can reach them."""

import contextlib
import os
import pwd
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from support.project import ROOT
from support.rules import require_marker

NODES = {"one", "two"}
PREFIX = ROOT / "target/servers/slurm/usr"
LIBRARIES = PREFIX / "lib" / (sysconfig.get_config_var("MULTIARCH") or "")
LIBRARY_PATH = f"{LIBRARIES}:{LIBRARIES}/slurm-wlm"

CONFIG = """
ClusterName=tests
SlurmctldHost=localhost(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
PluginDir={libraries}/slurm-wlm
AuthType=auth/none
CredType=cred/none
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog={folder}/prolog
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
MinJobAge=3600
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=2 RealMemory=4096
NodeName=two NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=2 RealMemory=4096
PartitionName=main Nodes=one,two Default=YES
PartitionName=other Nodes=two
"""

# Runs inside the namespaces. Slurm's address lookup fails if 127.0.0.1 is the only address.
START = """
import fcntl, os, pathlib, shutil, socket, struct, subprocess, time
SET_FLAGS, SET_ADDRESS, UP = 0x8914, 0x8916, 1
control = socket.socket()
fcntl.ioctl(control, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
fcntl.ioctl(control, SET_ADDRESS, struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2")))
socket.sethostname("localhost")
controller = subprocess.Popen(["slurmctld-wlm", "-D"])
while controller.poll() is None and socket.socket().connect_ex(("127.0.0.1", 6817)):
    time.sleep(0.02)
worker = ["slurmd-wlm", "-D", "-d", shutil.which("slurmstepd-wlm")]
workers = [subprocess.Popen([*worker, "-N", name]) for name in ("one", "two")]
pathlib.Path("started").touch()
while True:
    os.wait()
"""
# Anyone but root needs a user namespace to make the others. Root must not have one, since Slurm then sets groups.
IS_ROOT = os.getuid() == 0
NEW_USER = [] if IS_ROOT else ["--map-current-user", "--keep-caps"]
ENTER_USER = [] if IS_ROOT else ["--user", "--preserve-credentials"]


def until(condition, what):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


class Cluster:
    def __init__(self):
        require_marker("integration")
        # Not under pytest's folder, whose path may be too long for a socket.
        self.folder, self.process = Path(tempfile.mkdtemp(prefix="slurm-")), None
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf"), "PATH": f"{self.folder}/bin:{os.environ['PATH']}"}
        self.brake, self.earlier = self.folder / "brake", set()

    def script(self, name, text):
        (self.folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.folder / name).chmod(0o755)

    def start(self):
        assert PREFIX.exists(), "Slurm is missing; run scripts/install-servers"
        for name in ["bin", "state", "spool-one", "spool-two"]:
            (self.folder / name).mkdir()
        (self.folder / "slurm.conf").write_text(
            CONFIG.format(folder=self.folder, libraries=LIBRARIES, user=pwd.getpwuid(os.getuid()).pw_name)
        )
        folder = shlex.quote(str(self.folder))
        self.script("prolog", f"env -0 >{folder}/$SLURM_JOB_ID.env; while [ -e {folder}/brake ]; do sleep 0.05; done")
        # When the first process of a PID namespace dies, all do. The signals pass pytest's own death on to it.
        unshare = ["unshare", *NEW_USER, "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *unshare, sys.executable, "-c", START],
                cwd=self.folder,
                env=self.env | {"LD_LIBRARY_PATH": LIBRARY_PATH, "PATH": f"{PREFIX}/sbin:{os.environ['PATH']}"},
                stdout=log,
                stderr=log,
            )
        # qbuild stays outside, and finds the real commands behind these.
        for program in ["sbatch", "squeue", "scancel", "sinfo"]:
            enter = ["nsenter", f"--target={self.process.pid}", *ENTER_USER, "--net", "--uts"]
            real = ["env", f"LD_LIBRARY_PATH={LIBRARY_PATH}", str(PREFIX / "bin" / program)]
            self.script(f"bin/{program}", f'exec {shlex.join(enter + real)} "$@"')
        try:
            until(self.is_ready, "the workers")
        except AssertionError as error:
            raise RuntimeError(f"Slurm did not start:\n{(self.folder / 'log').read_text()[-3000:]}") from error

    def is_ready(self):
        assert self.process.poll() is None, "the cluster has ended"
        if not (self.folder / "started").exists():
            return False
        return set(self.run("sinfo", "--noheader", "--Node", "--format=%t").split()) == {"idle"}

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, *command):
        return subprocess.run(command, env=self.env, capture_output=True, text=True, check=True, timeout=60).stdout

    def jobs(self, state="all"):
        """Those submitted since the last `reset`."""
        fields = ["id", "state", "node", "memory", "partition", "name"]
        lines = self.run("squeue", "--noheader", f"--states={state}", "--sort=i", "--format=%i|%T|%N|%m|%P|%j")
        jobs = [dict(zip(fields, line.split("|", 5), strict=True)) for line in lines.splitlines()]
        return [job for job in jobs if job["id"] not in self.earlier]

    def environment_of(self, job):
        variables = (self.folder / f"{job['id']}.env").read_text().split("\0")
        return dict(variable.split("=", 1) for variable in variables if variable)

    def wrap(self, project, program, script):
        """Gives the project a script in the program's place, in which `real` is the program."""
        real = shlex.quote(str(self.folder / "bin" / program))
        project.write(f"wrappers/{program}", f'#!/bin/bash\nreal() {{ {real} "$@"; }}\n{script}\n').chmod(0o755)
        project.env["PATH"] = f"{project.folder / 'wrappers'}:{self.env['PATH']}"

    def running(self, count):
        return until(lambda: len(jobs := self.jobs("RUNNING")) >= count and jobs, f"{count} running jobs")

    def hold(self):
        """Jobs still start, but wait before their program until `release`."""
        self.brake.touch()

    def release(self):
        self.brake.unlink(missing_ok=True)

    def reset(self):
        self.run("scancel", "--me")
        self.release()
        until(lambda: not self.jobs("PENDING,RUNNING,COMPLETING"), "an empty queue")
        self.earlier |= {job["id"] for job in self.jobs()}

    def process_with(self, argument):
        """The id of the process in the cluster that has this argument."""
        namespace = os.readlink(f"/proc/{self.process.pid}/ns/pid_for_children")
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(path / "ns/pid") != namespace:
                    continue
                if argument.encode() in (path / "cmdline").read_bytes().split(b"\0"):
                    return int(path.name)
        return None
