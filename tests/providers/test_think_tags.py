import pytest

from minimal_agents.contracts.model import ReasoningDelta, TextDelta
from minimal_agents.providers.repair.reply import ThinkTags, split_unopened


@pytest.mark.parametrize(
    ("text", "starts_thinking", "reasoning", "answer"),
    [
        ("<think>a < b</think>\n\nc", False, "a < b", "c"),
        ("\n<think></think>b</think>", False, "", "b</think>"),
        ("a</think>b", True, "a", "b"),
        ("<think>a</think>b", True, "a", "b"),
        ("<think>never closed</thi", False, "never closed</thi", ""),
        ("Use <think>x</think> tags", False, "", "Use <think>x</think> tags"),
        ("  <thin", False, "", "  <thin"),
    ],
)
def test_tags_are_read_alike_at_every_chunk_size(text, starts_thinking, reasoning, answer):
    for size in range(1, len(text) + 1):
        tags = ThinkTags(starts_thinking)
        deltas = [d for at in range(0, len(text), size) for d in tags.feed(text[at : at + size])]
        deltas += tags.end()
        assert "".join(d.text for d in deltas if isinstance(d, ReasoningDelta)) == reasoning
        assert "".join(d.text for d in deltas if isinstance(d, TextDelta)) == answer


def test_a_closing_tag_alone_ends_reasoning():
    assert split_unopened("hmm\n</think>\n\n42") == ("hmm\n", "42")


@pytest.mark.parametrize(
    "text", ["It ends with </think>\nand so on", "用</think>结束", "```\n</think>\n```\nlike so"]
)
def test_a_mention_of_the_closing_tag_stays_in_the_answer(text):
    assert split_unopened(text) == ("", text)
