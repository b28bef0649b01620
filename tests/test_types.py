"""Type checkers accept a typical script, know its types, and find its mistakes."""

import sys

import pytest

from .helpers import python


@pytest.mark.parametrize(
    "checker", [["mypy"], ["pyright", "--pythonpath", sys.executable]], ids=lambda x: x[0]
)
def test_a_users_script_is_understood(checker):
    pytest.importorskip(checker[0])
    python("-m", *checker, "tests/typed_script.py", PYRIGHT_PYTHON_IGNORE_WARNINGS="1")
