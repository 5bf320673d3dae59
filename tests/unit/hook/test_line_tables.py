import argparse
import sys
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from fr_agent.hook.adapters.children import line_tables


def codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            yield from codes(constant)


def test_lines_are_those_that_python_gives():
    decode = line_tables.line_in_3_10 if sys.version_info < (3, 11) else line_tables.line_from_3_11
    found, expected = [], []
    for code in codes(compile(Path(argparse.__file__).read_bytes(), "argparse.py", "exec")):
        for start, end, line in code.co_lines():
            for offset in {start, end - 2}:
                found.append(decode(code.co_linetable, code.co_firstlineno, offset // 2))
                expected.append(line or 0)
    assert found == expected and len(found) > 1000


def test_a_table_of_3_10_has_long_steps_and_instructions_without_a_line():
    table = bytes([4, 1, 0, 127, 2, 73, 2, 128, 2, 256 - 3])
    lines = [line_tables.line_in_3_10(table, 10, instruction) for instruction in range(6)]
    assert lines == [11, 11, 211, 0, 208, 0]


@given(st.binary(max_size=200), st.integers(-5, 500))
def test_garbage_gives_a_number_of_bounded_size(table, instruction):
    for decode in line_tables.line_in_3_10, line_tables.line_from_3_11:
        assert abs(decode(table, 1, instruction)) < 1 << 48
