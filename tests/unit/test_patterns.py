"""The shortcut for many excludes changes no match."""

from fnmatch import fnmatchcase

from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.config import Patterns


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(
    st.lists(st.text("ab*?[]!", max_size=6), max_size=4), st.lists(st.text("ab[]!", max_size=3), max_size=4)
)
def test_the_first_match_is_fnmatchs(patterns, names):
    matching = (pattern for pattern in patterns if any(fnmatchcase(name, pattern) for name in names))
    assert Patterns(patterns).first_match(names) == next(matching, None)
