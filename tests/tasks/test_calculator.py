import re
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanochat.tasks.calculator import calculate
from tests.helpers import shared

RESULTS = {
    "482*17": "8194",
    "48/2": "24",
    "0.1+0.2": "0.3",
    "1/3*3": "1",
    " 3 - 10\n": "-7",
    "-0.0": "0",
    "100": "100",
    "10/3": "3.333333",
    "-2/3": "-0.6666667",
    "1/997": "0.001003009",
    "1000000/3": "333333.3333",
    "1/1024": "0.0009765625",
    "1/30000000": "0.00000003333333",
    "10**22": "10000000000000000000000",
    "12345678901234567.89+0.01": "12345678901234567.9",
    "2**-2": "0.25",
    "2**0.5": "1.414214",
    "27**(1/3)": "3",
    "1.005**360": "6.022575",
    "7//2 + 7%4": "6",
    "1,234,567+1,000.5": "1235567.5",
    "007+1.05+.05+5.": "13.1",
    "'strawberry'.count('r')": "3",
    '"1,000 and 007".count("0")': "5",
    "'héé'.count('é') * 1.5": "3",
}
REFUSED = [
    *["", " ", "x", "True", "1+", "1,2", "1,0000", "1 2", "1e9", "0x10", "1j", "1<2", "1<<9", "...", "()"],
    *["1/0", "1%0", "0**-1", "(-8)**0.5", "9**9**9", "2**9999", "10**100", "0.1**9999", "10**-100"],
    *["'a'", "'a'*9", "'%9d'%1", "'a'.upper()", "'a'.count(1)", "'a'.count()", "'a'.count", "(1).count('1')"],
    *["abs(-1)", "__import__('os')", "''.__class__", "[1]*9", "f'{1}'.count('1')", "1 if 1 else 2"],
    *["'\0'.count('a')", "'\ud800'.count('a')", "'\\d'.count('d')", "٣+1"],
    *["(" * 100 + "1" + ")" * 100, "-" * 100_000 + "1", "9" * 5000, "*".join(["9**999"] * 40)],
]


@pytest.mark.parametrize("expression", RESULTS)
def test_results_are_written_as_people_write_them(expression):
    assert calculate(expression) == RESULTS[expression]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("expression", REFUSED, ids=lambda expression: ascii(expression[:20]))
def test_anything_else_is_refused(expression):
    assert calculate(expression) is None


def test_generated_text_is_never_run(tmp_path):
    assert calculate(f"open({str(tmp_path / 'made')!r}, 'w')") is None
    assert not list(tmp_path.iterdir())


def test_any_thread_may_call():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(calculate, [*RESULTS, "9**9**9"] * 5)) == [*RESULTS.values(), None] * 5


@given(st.lists(st.sampled_from([*"0199.,+-*/%() '", "**", "'a'", ".count("]), max_size=12).map("".join))
def test_it_gives_a_plain_number_or_refuses(expression):
    result = calculate(expression)
    assert result is None or re.fullmatch(r"-?\d+(\.\d*[1-9])?", result)


def test_every_call_in_gsm8k():
    files = shared("data/tasks/openai/gsm8k/main").glob("*.parquet")
    answers = "\n".join(answer for path in files for answer in pq.read_table(path)["answer"].to_pylist())
    calls = re.findall(r"<<(.*?)=(.*?)>>", answers)
    assert len(calls) == 27_998
    for expression, written in calls:
        result = calculate(expression)
        assert Fraction(result) == Fraction(written), expression
        if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d*[1-9])?", written):  # a few are written 6.00, .5 or 3/4
            assert result == written
