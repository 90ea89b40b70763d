"""Runs qbuild under ptrace, so that a test can act at an exact system call."""

import ctypes
import os
import platform
import signal
import struct
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass

from support.project import QBUILD
from support.rules import require_marker

NUMBERS = {
    "x86_64": {"read": [0, 17], "write": [1, 18, 20], "copy": [40, 326], "rename": [82, 264, 316], "unlink": [87, 263]},
    "aarch64": {"read": [63, 67], "write": [64, 66, 68], "copy": [71, 285], "rename": [38, 276], "unlink": [35]},
}
CHANGES = ("write", "copy", "rename", "unlink")

TRACEME, SYSCALL, SETOPTIONS, GET_SYSCALL_INFO = 0, 24, 0x4200, 0x420E
TRACESYSGOOD, TRACECLONE, EXITKILL = 0x1, 0x8, 0x100000
ALL_THREADS = 0x40000000
ENTRY = 1

ptrace = ctypes.CDLL(None).ptrace
ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
ptrace.restype = ctypes.c_long


@dataclass
class Traced:
    status: int
    output: str
    acted: bool
    calls: int


def _be_traced():
    # A shell starts background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if ptrace(TRACEME, 0, None, None) != 0:
        raise OSError("ptrace is not permitted")


def _is_entering(thread, numbers, file):
    info = ctypes.create_string_buffer(88)
    ptrace(GET_SYSCALL_INFO, thread, len(info), info)
    stage, number, descriptor = struct.unpack_from("B23xQQ", info)
    if stage != ENTRY or number not in numbers:
        return False
    return file is None or os.path.samefile(f"/proc/{thread}/fd/{descriptor}", file)


def run_traced(project, arguments, calls, nth, action, file=None):
    """Calls `action(pid)` just before the nth of `calls`, counted from 1 over all threads.

    With `file`, only calls whose first argument is a descriptor of that file count.
    """
    require_marker("linux")
    wanted, seen = {number for call in calls for number in NUMBERS[platform.machine()][call]}, 0
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [QBUILD, *arguments],
            cwd=project.folder,
            env=project.env,
            stdout=output,
            stderr=output,
            preexec_fn=_be_traced,
            process_group=0,
        )
        try:
            os.waitpid(process.pid, 0)
            assert ptrace(SETOPTIONS, process.pid, None, TRACESYSGOOD | TRACECLONE | EXITKILL) == 0
            ptrace(SYSCALL, process.pid, None, None)
            while process.returncode is None:
                thread, status = os.waitpid(-process.pid, ALL_THREADS)
                if not os.WIFSTOPPED(status):
                    process.returncode = os.waitstatus_to_exitcode(status) if thread == process.pid else None
                    continue
                stop = os.WSTOPSIG(status)
                is_call = stop == signal.SIGTRAP | 0x80
                if is_call and seen < nth and _is_entering(thread, wanted, file):
                    seen += 1
                    if seen == nth:
                        action(process.pid)
                is_from_tracing = is_call or stop in (signal.SIGTRAP, signal.SIGSTOP)
                ptrace(SYSCALL, thread, None, None if is_from_tracing else stop)
        finally:
            if process.returncode is None:
                os.kill(process.pid, signal.SIGKILL)
                with suppress(ChildProcessError):
                    while True:
                        os.waitpid(-process.pid, ALL_THREADS)
        output.seek(0)
        return Traced(process.returncode, output.read(), seen == nth, seen)
