import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimal_agents.search import TextIndex

INDEX = TextIndex(
    ["查询发票并解释", "get_weather: the forecast for a city", "sendEmail 发邮件", "猫粮"]
)


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("这张发票是什么", [0]),
        ("猫", [3]),
        ("What are the ＦＯＲＥＣＡＳＴＳ?", [1]),
        ("weather", [1]),
        ("send an email", [2]),
        ("what is the", []),
    ],
)
def test_words_are_found_in_either_language(query, found):
    assert INDEX.search(query) == found


@settings(derandomize=True, database=None)
@given(st.text() | st.text('"*()^:-+ NEARORANDx'))
def test_no_query_is_syntax(query):
    assert 1 in INDEX.search(f"weather {query}")
