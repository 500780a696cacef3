"""What a crash prints. The product catches its own, so most leave no traceback and no special status."""

import re

SIGNS = (
    # A command.
    r"^error: unexpected \w+",
    # The daemon's log, and the findings of a report, whose table may break the line.
    r"(check|assessing\s+the\s+risk)\s+failed\s+with",
    r"failed, and will be restarted",
    r"cannot process a change in the cgroup tree",
    r"cannot answer a request",
    # Its metrics, which also count a failure whose container has gone.
    r"^gpu_cgroup_check_failures_total [1-9]",
    # What asyncio reports to the daemon, which logs it on one line.
    r"Exception in callback|Task exception was never retrieved|Task was destroyed but it is pending",
    r"[Uu]nhandled exception|Fatal (\w+ )?error|Unclosed (client session|connect|response)",
    # Python itself.
    r"Traceback \(most recent call last\)|Exception ignored|Fatal Python error|was never awaited",
)
_SIGN = re.compile("|".join(SIGNS), re.M)


def assert_no_crash(*texts, expected=None):
    """For a test that causes one on purpose, `expected` is a pattern that the lines about it match."""
    for text in filter(None, texts):
        for sign in _SIGN.finditer(text):
            start = text.rfind("\n", 0, sign.start()) + 1
            line = text[start : sign.end()] + text[sign.end() :].partition("\n")[0]
            if not (expected and re.search(expected, line)):
                raise AssertionError(f"the reconciler crashed:\n{text[start : start + 4000]}")


def uncrashed(done, expected=None):
    """Returns the finished command."""
    assert_no_crash(done.stderr, done.stdout, expected=expected)
    return done
