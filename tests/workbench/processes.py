"""More processes in a container, as `docker exec` starts them."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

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


class Job(subprocess.Popen):
    """job.py, which lists the requests. Nodes are named as in /dev."""

    def __init__(self, bench, container, prefix=()):
        command = [
            *prefix,
            sys.executable,
            "-IS",
            Path(__file__).with_name("job.py"),
            *container.paths.values(),
        ]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._bench = bench
        assert self.stdout.readline() == "ready\n"

    def ask(self, *words):
        print(*words, file=self.stdin, flush=True)
        answer = self.stdout.readline()
        assert answer, "the job has ended"
        return answer.strip()

    def open(self, *names):
        return self.ask("open", *(self._bench.dev / name for name in names or ["nvidiactl"]))

    def fork(self, count, *names):
        pids = [int(pid) for pid in self.ask("fork", count, *(self._bench.dev / n for n in names)).split()]
        for pid in pids:
            self._bench.processes.show(pid)
        return pids

    @contextlib.contextmanager
    def repeating(self, how, name="nvidiactl"):
        assert self.ask(how, self._bench.dev / name) == "begun"
        yield
        self.rounds = int(self.ask("stop"))


class Processes:
    def __init__(self, bench):
        self._bench, self._started = bench, []

    def start(self, container, *arguments, program="sleep", pause=TICKS_APART, **options):
        time.sleep(pause)
        process = subprocess.Popen([program, *(arguments or ["3600"])], **options)
        self._started.append(process)
        self.join(container, process.pid)
        time.sleep(pause)
        return process

    def job(self, container, *requests, prefix=()):
        self._started.append(job := Job(self._bench, container, prefix))
        self.show(job.pid)
        for request in requests:
            job.ask(request)
        time.sleep(TICKS_APART)
        return job

    def start_with_pid(self, container, pid):
        """It ends when its standard input closes."""
        command = [sys.executable, "-IS", "-c", _WITH_PID, str(pid)]
        self._started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert int(self._started[-1].stdout.readline()) == pid
        self.join(container, pid)

    def join(self, container, pid):
        for path in container.paths.values():
            (path / "cgroup.procs").write_text(str(pid))
        self.show(pid)

    def show(self, pid):
        """Puts it in the bench's /proc."""
        if not os.path.lexists(link := self._bench.proc / str(pid)):
            link.symlink_to(f"/proc/{pid}")

    def close(self):
        for process in self._started:
            if not process.stdin or isinstance(process, Job):
                process.kill()
            process.communicate()
