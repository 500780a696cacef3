"""Changes to the product's own process, for what a test cannot cause from outside.

A patch is a function in this package with `@patch`. A test calls it with arguments that JSON can hold, and
`+` joins several:

    bench.daemon(patch=kernels.without_replace() + timing.still_for(5))

Its body runs in the product's process, before the command line does. It imports the product only there, so
that `from_folder` can choose a release. A rig has no other part of the tests, so import none here.
"""

import functools
import json
import os
import sys


def patch(function):
    """Calling the result only names the call. __main__.py makes it."""

    @functools.wraps(function)
    def name_the_call(*arguments, **options):
        return ((function.__module__, function.__name__, arguments, options),)

    return name_the_call


def launcher(python, patches):
    """The start of a command line that stands for `reconciler`."""
    return [python, "-m", __name__, json.dumps(patches, default=os.fspath)]


def replace(owner, **values):
    """Fails if a name is gone, since a patch that does nothing leaves its test with nothing to prove."""
    for name, value in values.items():
        getattr(owner, name)
        setattr(owner, name, value)


def around(owner, name):
    """Puts the decorated function in place of that one, which it gets as its first argument."""
    real = getattr(owner, name)

    def install(wrapper):
        setattr(owner, name, lambda *arguments, **options: wrapper(real, *arguments, **options))

    return install


@patch
def from_folder(folder):
    """Runs the `reconciler` package that is in that folder. It must come first."""
    sys.path.insert(0, folder)
    import reconciler

    assert reconciler.__file__.startswith(folder), f"{reconciler.__file__} hides {folder}"


@patch
def first_on_path(folder):
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
