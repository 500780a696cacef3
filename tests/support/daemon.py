"""A running `reconciler run`, wherever it runs."""

import contextlib
import signal

from .metrics import Metrics


class Daemon(Metrics):
    """A subclass has `log` and `running`, and gives request(), send_signal() and stop(number).

    stop() returns the exit status.
    """

    def ready(self):
        """Returns the daemon, once it has finished its first pass."""

        def is_ready():
            assert self.running, f"the daemon exited:\n{self.log}"
            return self._is_ready()

        self.wait_until(is_ready, lambda: f"readiness:\n{self.log}")
        return self

    def _is_ready(self):
        return self.request("/readyz")[0] == 200

    def reload(self):
        """Returns once the config is applied."""
        before = self.log.count("the config is reloaded")
        self.send_signal(signal.SIGHUP)
        self.wait_until(lambda: self.log.count("the config is reloaded") > before, "the reload")

    def kill(self):
        self.stop(signal.SIGKILL)


@contextlib.contextmanager
def paused(process):
    """Holds a process still: a hung engine, or a daemon kept back while a test looks at the damage."""
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)
