"""A real Slurm controller and two workers, in namespaces of their own so that nothing else can reach them."""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

NODES = {"one", "two"}
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"

CONFIG = """
ClusterName=tests
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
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

# Slurm's address lookup fails if 127.0.0.1 is the only address.
START = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname localhost
munged -F -f --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \
    --seed-file="$PWD/munge.seed" &
until [ -S munge.socket ]; do sleep 0.02; done
slurmctld -D &
until ss -Hltn | grep -q :6817; do sleep 0.02; done
slurmd -D -N one &
slurmd -D -N two &
touch started
wait
"""


def until(condition, what):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


class Cluster:
    def __init__(self):
        # Not under pytest's folder, whose path may be too long for a socket.
        self.folder, self.process = Path(tempfile.mkdtemp(prefix="slurm-")), None
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf"), "PATH": f"{self.folder}/bin:{PATH}"}
        self.brake, self.earlier = self.folder / "brake", set()

    def script(self, name, text):
        (self.folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.folder / name).chmod(0o755)

    def start(self):
        for program in ["slurmctld", "slurmd", "sbatch", "munged", "ip"]:
            assert shutil.which(program, path=PATH), f"{program} is missing; run scripts/install-servers"
        for name in ["bin", "state", "spool-one", "spool-two"]:
            (self.folder / name).mkdir()
        (self.folder / "slurm.conf").write_text(CONFIG.format(folder=self.folder))
        (self.folder / "munge.key").touch(0o600)
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        folder = shlex.quote(str(self.folder))
        self.script("prolog", f"env -0 >{folder}/$SLURM_JOB_ID.env; while [ -e {folder}/brake ]; do sleep 0.05; done")
        # When the first process of a PID namespace dies, all do. The signals pass pytest's own death on to it.
        unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *unshare, "sh", "-c", START],
                cwd=self.folder,
                env=self.env | {"PATH": PATH},
                stdout=log,
                stderr=log,
            )
        # qbuild stays outside, and finds the real commands behind these.
        for program in ["sbatch", "squeue", "scancel", "sinfo"]:
            enter = ["nsenter", f"--target={self.process.pid}", "--net", "--uts", shutil.which(program, path=PATH)]
            self.script(f"bin/{program}", f'exec {shlex.join(enter)} "$@"')
        try:
            until(self.is_ready, "the workers")
        except AssertionError as error:
            raise RuntimeError(f"Slurm did not start:\n{(self.folder / 'log').read_text()[-3000:]}") from error

    def is_ready(self):
        assert self.process.poll() is None, "making namespaces takes root"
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
