"""More processes in a container, as `docker exec` starts them."""

import os
import subprocess
import sys
import time

# Start times are counted in hundredths of a second.
TICKS_APART = 0.03

# clone3(2) with set_tid gives a new process the PID that it asks for.
_WITH_PID = """
import ctypes, os, signal, struct, sys
wanted = ctypes.c_int(int(sys.argv[1]))
arguments = struct.pack("10Q", 0, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, ctypes.addressof(wanted), 1)
pid = ctypes.PyDLL(None).syscall(435, arguments, len(arguments))
if pid == 0:
    os.execvp("cat", ["cat"])
print(pid, flush=True)
os.wait()
"""


class Processes:
    def __init__(self, bench):
        self._bench, self._started = bench, []

    def start(self, container, *arguments, program="sleep", **options):
        time.sleep(TICKS_APART)
        process = subprocess.Popen([program, *(arguments or ["3600"])], **options)
        self._started.append(process)
        self._join(container, process.pid)
        time.sleep(TICKS_APART)
        return process

    def start_with_pid(self, container, pid):
        """It ends when its standard input closes."""
        command = [sys.executable, "-IS", "-c", _WITH_PID, str(pid)]
        self._started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert int(self._started[-1].stdout.readline()) == pid
        self._join(container, pid)

    def _join(self, container, pid):
        for path in container.paths.values():
            (path / "cgroup.procs").write_text(str(pid))
        if not os.path.lexists(link := self._bench.proc / str(pid)):
            link.symlink_to(f"/proc/{pid}")

    def close(self):
        for process in self._started:
            if not process.stdin:
                process.kill()
            process.communicate()
