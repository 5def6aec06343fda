import pytest

from minimal_agents import (
    AgentConfig,
    ConfigError,
    HelloAgentsLLM,
    MinimalAgent,
    ScriptedLLMBackend,
)
from minimal_agents.contracts.messages import LLMResponse, Usage
from minimal_agents.tools import Image
from tests.support.model_server import ModelServer, error
from tests.support.scripts import call, of_type, scripted
from tests.support.ways import LOOK, bank

PRICES = {
    "openai:gpt-4o-mini": {"input": 2, "cached": 0.5, "output": 8},
    "gpt-4o": {"input": 9, "output": 9},
}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(3000)


async def test_cost_counts_cached_tokens_and_can_be_a_budget():
    reply = LLMResponse("ok", usage=Usage(1_000_000, 100_000, 400_000), model="gpt-4o-mini-2026")
    result = await scripted([reply], prices=PRICES)[0].session().send("go")
    assert result.usage.cost == pytest.approx(1.2 + 0.2 + 0.8)

    costly = LOOK | {"usage": {"prompt_tokens": 1_000_000}}
    agent, _ = scripted([costly, "Partial."], bank([]), prices=PRICES, max_cost=1)
    assert (await agent.session().send("go")).status == "limit"


async def test_a_cost_budget_without_a_price_spends_nothing():
    agent, backend = scripted(["ok"], max_cost=1)
    assert "no price for 'scripted'" in (await agent.session().send("go")).text
    assert backend.calls == []
    with pytest.raises(ConfigError, match="price of m"):
        AgentConfig(prices={"m": {"in": 1}})


class Echo:
    def complete(self, messages):
        return {"content": "ok", "usage": {"prompt_tokens": 1_000_000}}


class Llama(Echo):
    model = "llama-3"


class OwnLLM(HelloAgentsLLM):
    def complete(self, messages):
        return Echo().complete(messages)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: ScriptedLLMBackend([Echo().complete([])]), "scripted"),
        (Echo, "Echo"),
        (Llama, "llama-3"),
        (OwnLLM, "OwnLLM"),
        (lambda: HelloAgentsLLM(Echo(), fallbacks=[Llama()]), "Echo"),
    ],
)
async def test_a_backend_is_logged_by_its_name_and_priced_by_that_or_the_default_model(make, name):
    for prices, cost in [(PRICES, 2), (PRICES | {name: {"input": 5, "output": 5}}, 5)]:
        session = MinimalAgent("a", make(), config=AgentConfig(prices=prices, max_cost=9)).session()
        assert (await session.send("go")).usage.cost == cost
        assert [asked.model for asked in of_type(session, "model_asked")] == [name]


async def test_a_backend_takes_a_given_name_but_not_that_of_the_environment(monkeypatch):
    monkeypatch.setenv("LLM_MODEL_ID", "deepseek:deepseek-flash")
    for llm, name in [(Echo(), "Echo"), (HelloAgentsLLM(Llama(), "mine"), "mine")]:
        await (session := MinimalAgent("a", llm).session()).send("go")
        assert [asked.model for asked in of_type(session, "model_asked")] == [name]


async def test_a_change_of_model_version_is_reported_once():
    session = scripted([LLMResponse("ok", model=name) for name in ("v1", "v1", "v2", "v2")])[
        0
    ].session()
    for _ in range(4):
        await session.send("go")
    assert [(e.was, e.now) for e in of_type(session, "model_changed")] == [("v1", "v2")]


@pytest.mark.parametrize(
    ("refusal", "status"),
    [
        (error(429, "No credit", code="insufficient_quota"), "done"),
        (error(401, "Bad key"), "failed"),
    ],
)
async def test_a_fallback_takes_over_on_exhausted_quota_but_not_on_a_wrong_key(refusal, status):
    with ModelServer([refusal]) as first, ModelServer([LOOK, "ok"]) as second:
        spare = HelloAgentsLLM(model="b", base_url=second.url)
        llm = HelloAgentsLLM(model="a", base_url=first.url, fallbacks=[spare])
        result = await MinimalAgent("a", llm, tools=bank([])).session().send("go")
    assert (result.status, len(first.requests)) == (status, 1)


async def test_images_are_logged_once_and_stay_in_the_conversation(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)

    def photo():
        return ["Taken.", Image.from_bytes(PNG + b"2")]

    agent, backend = scripted([call("photo"), "ok", "ok"], [photo])
    session = agent.session()
    await session.send("What is this?", images=[tmp_path / "a.png"])
    await session.send("And now?")
    _, asked, _, result, *_ = backend.calls[-1]["messages"]
    assert asked["content"][1]["image_url"]["url"] == Image.from_bytes(PNG).url
    assert "[image: image/png, 3 KiB]" in result["content"]
    assert str(session.events()).count("base64") == 2
    with pytest.raises(ConfigError, match="PNG, JPEG"):
        await session.send("This?", images=__file__)
