"""The name under which the kernel tests import the shared bpf(2) calls."""

from tests.support.guest.syscalls import *  # noqa: F403
