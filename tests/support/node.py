"""A booted system: a rig or a guest."""

import shlex
import subprocess

from .waiting import wait_until


def checked(done):
    assert done.returncode == 0, f"{done.args} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


class Node:
    """A subclass has `version`, that of its cgroups, and gives these:

    _execute(command)     the exit status, output and error output of a list of words
    write(path, text)     and read(path)
    attached(directory)   the ids of a cgroup's device programs
    listxattr(path)
    request(route)        the status and body of the daemon's answer, as guest/loopback.py gives them
    """

    wait_until = staticmethod(wait_until)

    def execute(self, *command, **options):
        """Like subprocess.run, with text captured."""
        words = [str(word) for word in command]
        return subprocess.CompletedProcess(shlex.join(words), *self._execute(words, **options))

    def output(self, *command, **options):
        return checked(self.execute(*command, **options)).stdout.strip()

    def sh(self, script, *arguments, **options):
        """Runs a shell script, which stops at the first error, and returns its output."""
        return self.output("sh", "-ec", script, "sh", *arguments, **options)

    def systemctl(self, *arguments):
        """Returns its output, once systemd has also applied the change to the cgroups."""
        output = self.output("systemctl", *arguments)
        self.settle()
        return output

    def settle(self):
        """systemd answers first and rewrites cgroups after, but before it takes another request."""
        show = ("systemctl", "show", "--property=Version")
        self.wait_until(lambda: self.execute(*show).returncode == 0, "systemd to answer")

    def cgroup_of(self, pid):
        """Its path in the hierarchy that filters devices."""
        paths = dict(line.split(":", 2)[1:] for line in self.read(f"/proc/{pid}/cgroup").splitlines())
        return paths["devices" if self.version == 1 else ""]

    def directory_of(self, cgroup):
        return f"/sys/fs/cgroup{'/devices' if self.version == 1 else ''}{cgroup}"
