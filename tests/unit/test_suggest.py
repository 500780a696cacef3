import pytest

from reconciler.base.text import similar

NAMES = ["ml/job-x/main", "ml/job-y/main", "ml/bert-7d9f8b6c5d-x2x9z/main", "ml/berg/main", "notebook", "/"]


@pytest.mark.parametrize(
    ("target", "best"),
    [
        ("job-x", "ml/job-x/main"),
        ("ML/Job-Y", "ml/job-y/main"),
        ("ml/jbo-x", "ml/job-x/main"),
        ("bert", "ml/bert-7d9f8b6c5d-x2x9z/main"),
        ("notbook", "notebook"),
    ],
)
def test_the_likeliest_name_comes_first(target, best):
    assert similar(target, NAMES)[0] == best


@pytest.mark.parametrize("target", ["", "x", "postgres", "z" * 100_000], ids=len)
def test_nothing_is_suggested_from_afar(target):
    assert similar(target, [*NAMES, ""]) == []
