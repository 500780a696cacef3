"""A running `reconciler run`, wherever it runs."""

import contextlib
import signal

from .metrics import Metrics


class Daemon(Metrics):
    """A subclass gives scrape(), `log`, send_signal(), and stop(number), which returns the exit status."""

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
