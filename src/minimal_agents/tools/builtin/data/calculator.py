"""Arithmetic on a syntax tree, in exact fractions wherever they stay small."""

import ast
import math
import operator
import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from ....contracts.tools import ToolError, ToolErrorCode, ToolExample, ToolResponse
from ...base import Tool, ToolParameter

Number = Fraction | float

_MAX_LENGTH = 2_000
_MAX_DIGITS = 3_000
_MAX_BITS = int(_MAX_DIGITS * math.log2(10))
_EXACT_IN_FLOAT = 2**53

_NUMBER = r"(?<![\w.])(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_UNITS = {"百": 2, "千": 3, "万": 4, "亿": 8}
_SPELLINGS = {
    r"^(请|帮我)*(计算|算一下|算)?:?\s*=?|(等于|是)?(多少|几)?[\s=?。]*$": "",
    r"[$¥€£元`]|\b(math|np)\.": "",
    r"乘以?|[×✕·⋅]|\\times|\\cdot|(?<=[\d)%])(?<!\b0)\s*x\s*(?=[\d(])": "*",
    r"除以|[÷⁄]|\\div": "/",
    r"加上?": "+",
    r"减去?|[−–—负]": "-",
    r"的平方根": "**0.5",
    r"的平方": "**2",
    r"的立方(?!根)": "**3",
    r"的(-?[\d.]+)次[方幂]": r"**\1",
    r"的(?=[\d.]+%)|(?<=%)\s*of\b": "*",
    r"\^": "**",
    r"\bmod\b": " % ",
    r"[{【]": "(",
    r"[}】]": ")",
    "π": "pi",
    r"(?:√|根号)\s*([\d.]+)": r"sqrt(\1)",
    "√|根号": "sqrt",
    r"(?<![\w.])0+(?=\d)": "",
    rf"({_NUMBER})(?:%(?!\s*[\w(.])|\s+%(?=\s*(?:$|[*/)])))": r"(\1/100)",
    r"(sin|cos|tan) ?\((-?[\d.]+) ?[°度]": r"\1(radians(\2)",
    rf"({_NUMBER})!": r"factorial(\1)",
    rf"({_NUMBER})\s*(?=\(|pi\b|sqrt)": r"\1*",
    r"\)\s*(?=\()": ")*",
}


def _power(base: Number, exponent: Number) -> Number:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        size = math.log2(max(abs(base.numerator), base.denominator))
        if size * abs(exponent) <= _MAX_BITS:
            return base**exponent.numerator
    return _sqrt(base) if exponent == 0.5 else math.pow(base, exponent)


def _sqrt(value: Number) -> Number:
    if isinstance(value, Fraction) and value >= 0:
        root = Fraction(math.isqrt(value.numerator), math.isqrt(value.denominator))
        if root * root == value:
            return root
    return math.sqrt(value)


def _round(value: Number, places: Number = 0) -> Number:
    """Halves go away from zero, as they do at school and in a spreadsheet."""
    scale = _power(Fraction(10), places)
    rounded = math.floor(max(value, -value) * scale + Fraction(1, 2)) / scale
    return rounded if value >= 0 else -rounded


def _on_integers(function: Callable[..., int], largest: float = math.inf) -> Callable[..., int]:
    def call(*values: Number) -> int:
        if any(value != int(value) for value in values):
            raise ValueError("it needs whole numbers")
        if any(value > largest for value in values):
            raise OverflowError
        return function(*map(int, values))

    return call


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FROM_MATH = "sin cos tan asin acos atan exp log log2 log10 floor ceil radians degrees"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": _sqrt,
    "pow": _power,
    "round": _round,
    "abs": abs,
    "min": lambda *values: min(values),
    "max": lambda *values: max(values),
    "sum": lambda *values: sum(values),
    "factorial": _on_integers(math.factorial, 5_000),
    "comb": _on_integers(math.comb, 20_000),
    "gcd": _on_integers(math.gcd),
    "ln": math.log,
    "lg": math.log10,
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
}
_CONSTANTS = {"pi": math.pi, "e": math.e}


def _normalise(expression: str) -> str:
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"**(\g<0>)", expression)  # NFKC alone would turn 2³ into 23
    text = re.sub(r"(\d*)([¼-¾⅐-⅞])", r"(0\1+\2)", text)
    text = " ".join(unicodedata.normalize("NFKC", text).lower().split())
    if not re.search(r"\b(min|max|sum|pow|round|comb|gcd|log) ?\(", text):  # commas part arguments
        grouped = r"(?<![\d.,])[1-9]\d{0,2}(,\d{3})+(?![\d,])"
        text = re.sub(grouped, lambda found: found[0].replace(",", ""), text)
    with_unit = r"(?<!\d)(\d++\.?\d*+) ?([百千万亿]+)"
    text = re.sub(with_unit, lambda n: f"({n[1]}e{sum(map(_UNITS.__getitem__, n[2]))})", text)
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _evaluate(node: ast.expr, source: bytes) -> Number:
    match node:
        case ast.Constant(value=int(value)):
            result: Any = value
        case ast.Constant(value=float()):
            digits, _, exponent = source[node.col_offset : node.end_col_offset].partition(b"e")
            result = Fraction(digits.decode()) * _power(Fraction(10), Fraction(int(exponent or 0)))
        case ast.Name(id=name) if name in _CONSTANTS:
            result = _CONSTANTS[name]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate(operand, source))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate(left, source), _evaluate(right, source))
        case ast.Call(ast.Name(id=name), arguments, []) if name in _FUNCTIONS:
            if name in ("min", "max", "sum") and len(arguments) == 1:
                arguments = getattr(arguments[0], "elts", arguments)
            result = _FUNCTIONS[name](*(_evaluate(argument, source) for argument in arguments))
        case _:
            raise SyntaxError
    if isinstance(result, float):
        if not math.isfinite(result):
            raise OverflowError
        return result
    exact = Fraction(result)
    small = max(exact.numerator.bit_length(), exact.denominator.bit_length()) <= _MAX_BITS
    return exact if small else float(exact)


def calculate(expression: str) -> int | float:
    """A float, or an exact integer where a float would lose digits."""
    advice = ""
    try:
        if len(expression) > _MAX_LENGTH:
            raise RecursionError
        source = _normalise(expression)
        value = _evaluate(ast.parse(source, mode="eval").body, source.encode())
        if isinstance(value, float):
            short = float(f"{value:.10g}")  # so that sin(30°) is 0.5, not 0.49999999999999994
            return short if math.isclose(short, value, rel_tol=4e-16) else value
        if value.denominator == 1 and abs(value) > _EXACT_IN_FLOAT:
            return value.numerator
        return float(value)
    except ZeroDivisionError:
        problem = "It divides by zero."
    except OverflowError:
        problem = f"A number is too large: the limit is {_MAX_DIGITS} digits, or 1e308 if inexact."
    except (RecursionError, MemoryError):
        problem = f"It is nested too deeply or longer than {_MAX_LENGTH} characters. Split it up."
    except (ValueError, TypeError) as error:
        problem = f"A function cannot take those values: {error}."
    except SyntaxError:
        problem = f"{expression[:80]!r} is not arithmetic."
        advice = f"Use only digits, + - * / ** % ( ), pi, e and: {' '.join(_FUNCTIONS)}."
    raise ToolError(ToolErrorCode.INVALID_PARAM, problem, suggestion=advice)


class CalculatorTool(Tool):
    """The `calculator` tool: evaluates arithmetic exactly, and never runs code."""

    risk = "read"
    examples = (
        ToolExample(
            {"expression": "84/6"},
            task="84 pears go into 6 crates. How many are in each?",
            result="84/6 = 14.0",
            answer="14 pears.",
            thoughts=("I need 84/6.", "I have the number."),
        ),
        ToolExample(
            {"expression": "35*12"},
            task="ferry.txt has the fare. What do 12 tickets cost?",
            after=("read_file", {"path": "ferry.txt"}, "Pier 2.\nThe fare is 35."),
            result="35*12 = 420.0",
            answer="12 tickets cost 420.",
            thoughts=(
                "I need to see ferry.txt first.",
                "The fare is 35. The request is for 12 tickets, so I need 35*12.",
                "I have the cost of 12 tickets.",
            ),
        ),
    )

    def __init__(self) -> None:
        super().__init__("calculator", "Do arithmetic.")

    def get_parameters(self) -> list[ToolParameter]:
        return [ToolParameter("expression", "string")]

    def run(self, parameters: dict[str, Any]) -> ToolResponse:
        expression = self._rename(parameters).get("expression", "")
        try:
            result = calculate(expression)
        except ToolError as error:
            return error.response
        data = {"expression": expression, "result": result}
        return ToolResponse.success(f"{expression.rstrip('=＝?？ ')} = {result}", data)

    def _rename(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {"expression": arguments["input"]} if arguments.keys() == {"input"} else arguments
