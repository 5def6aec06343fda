import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.tools.builtin import CalculatorTool


def calculate(expression):
    return CalculatorTool().run({"expression": expression})


def test_the_message_has_its_published_form():
    assert calculate("2+3").to_message() == (
        '{"status": "success", "text": "2+3 = 5.0", "data": {"expression": "2+3", "result": 5.0}}'
    )


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1+0.2", 0.3),
        ("2^64+1", 2**64 + 1),
        ("10**30/2+1", 5 * 10**29 + 1),
        ("（１２＋８）×３÷４＝？", 15),
        ("计算3乘以4加5等于多少", 17),
        ("1.5万+2亿", 200_015_000),
        ("200的15%", 30),
        ("$1,200.50 * 2", 2401),
        ("max(1,200)", 200),
        ("80*15% - 2", 10),
        ("10 % 3 + 10%3", 2),
        ("2³ + √16 + 3!", 18),
        ("1½ * 2", 3),
        ("2(3+4) x 02", 28),
        ("math.log10(1000)", 3),
        ("sin(30°)", 0.5),
        ("round(2.675, 2)", 2.68),
        ("sum([1, 2, 3.5e1])", 38),
        ("-2**2", -4),
        ("sqrt(2)", 2**0.5),
    ],
)
def test_it_reads_arithmetic_as_people_write_it(expression, result):
    assert calculate(expression).data["result"] == result


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("9**9**9", "too large"),
        ("1e999999999", "too large"),
        ("factorial(10**9)", "too large"),
        ("round(1, 10**9)", "too large"),
        ("1/0", "zero"),
        ("sqrt(-1)", "cannot take"),
        ("__import__('os').getcwd()", "not arithmetic"),
        ("1,5+2", "not arithmetic"),
        ("3万5", "not arithmetic"),
        ("0x1f + 30度", "not arithmetic"),
        ("", "not arithmetic"),
        pytest.param("1+" * 2000 + "1", "longer", id="long"),
    ],
)
def test_it_refuses_with_the_reason(expression, words):
    response = calculate(expression)
    assert response.error_info["code"] == "invalid_input"
    assert words in response.text


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("0123456789+-*/^%!().,e ×万²√", max_size=14))
def test_any_text_gives_a_number_or_a_refusal(expression):
    response = calculate(expression)
    assert "result" in response.data or response.error_info["code"] == "invalid_input"
