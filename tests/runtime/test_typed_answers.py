"""A typed answer is validated once, and the log keeps the verdict."""

import datetime
import uuid
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, PrivateAttr, SecretStr, model_validator

from minimal_agents import AgentBase, MinimalAgent, ReActAgent, ScriptedLLMBackend, Session
from minimal_agents.stores.opening import open_store
from tests.support.scripts import call, results, scripted

stock, converted = set(), []


def to_cents(euros):
    converted.append(euros)
    return euros * 100


def in_stock(sku):
    assert sku in stock, "out of stock"
    return sku


Cents = Annotated[int, Field(le=50), AfterValidator(to_cents)]
Sku = Annotated[str, AfterValidator(in_stock)]


class Refund(BaseModel):
    amount: Cents


@dataclass
class Price:
    amount: int

    def __post_init__(self):
        self.amount = to_cents(self.amount)


class Lossy(BaseModel):
    pin: SecretStr
    reasoning: str = Field(exclude=True)
    first_name: str = Field(serialization_alias="firstName")


class Ticket(Lossy):
    amount: Cents
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


class Derived(Refund):
    _label: str = PrivateAttr("")

    @model_validator(mode="after")
    def label(self):
        self._label = f"{self.amount} cents"
        return self


class Order(BaseModel):
    sku: Sku
    refund: Refund


class Flight(BaseModel):
    number: str
    date: datetime.date = Field(strict=True)


class NoFlight(BaseModel):
    reason: str = ""


class Trip(BaseModel):
    legs: list[Flight | NoFlight]


REPLY = '{"amount": 12, "pin": "1234", "reasoning": "r", "first_name": "A"}'
ORDER = '{"sku": "%s", "refund": {"amount": 12}}'


@pytest.fixture(autouse=True)
def shop():
    converted.clear()
    stock.clear()
    stock.add("A")


def agent_of(solve, *replies, **settings):
    kind = type("Own", (AgentBase,), {"solve": staticmethod(solve)})
    return kind("a", ScriptedLLMBackend(list(replies)), **settings)


async def sent(agent):
    """Return the result of a run, and its session as another process would open it."""
    store = open_store(None)
    return await Session(agent, "s", store).send("go"), Session(agent, "s", store)


@pytest.mark.parametrize("kind", [Refund, Price, Ticket, Derived])
async def test_a_conversion_applies_once(kind):
    result, reopened = await sent(MinimalAgent("a", ScriptedLLMBackend([REPLY]), output_type=kind))
    assert (result.output.amount, converted) == (1200, [12])
    assert reopened.result.output == result.output


@pytest.mark.parametrize(
    ("kind", "reply", "value"),
    [(Cents, "12", 1200), (list[Cents], "[12]", [1200]), (str | int, '"12"', "12")],
)
async def test_a_plain_value_is_validated_once_too(kind, reply, value):
    result, reopened = await sent(MinimalAgent("a", ScriptedLLMBackend([reply]), output_type=kind))
    assert result.output == reopened.result.output == value


@pytest.mark.parametrize("kind", [Lossy, Ticket])
async def test_what_a_dump_would_lose_is_kept(kind):
    result, reopened = await sent(MinimalAgent("a", ScriptedLLMBackend([REPLY]), output_type=kind))
    for got in (result.output, reopened.result.output):
        assert (got.pin.get_secret_value(), got.reasoning, got.first_name) == ("1234", "r", "A")
    assert "1234" not in result.text.replace(str(getattr(result.output, "id", "")), "")


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        (Refund, lambda: Refund(amount=12)),
        (Refund, lambda: {"amount": 12}),
        (list[Price], lambda: [Price(12)]),
        (Order, lambda: {"sku": "A", "refund": Refund(amount=12)}),
    ],
)
async def test_what_the_agents_code_builds_is_validated_once(kind, build):
    async def solve(run, task):
        return build()

    result, reopened = await sent(agent_of(solve, output_type=kind))
    assert converted == [12] and '"amount": 1200}' in result.text
    stock.clear()
    assert reopened.result.output == result.output
    await reopened.replay()


async def test_an_edit_is_kept_and_the_programs_own_secret_is_not_logged():
    async def solve(run, task):
        ticket = await run.ask(task, output_type=Ticket)
        ticket.amount, ticket.pin = ticket.amount + 1, SecretStr("hunter2")
        return ticket

    result, reopened = await sent(agent_of(solve, REPLY, output_type=Ticket))
    assert result.output.amount == reopened.result.output.amount == 1201
    assert "hunter2" not in repr(reopened.events())


def test_an_answer_passes_through_other_agents_unchanged():
    class Outer(MinimalAgent):
        def run(self, text):
            return super().run(text)

    assert Outer("a", ScriptedLLMBackend(["12"]), output_type=Cents).run("go") == 1200
    inner = MinimalAgent("clerk", ScriptedLLMBackend([REPLY]), output_type=Refund)
    backend = ScriptedLLMBackend([call("clerk", task="go"), "Done."])
    MinimalAgent("a", backend, tools=[inner]).run("go")
    assert (results(backend)[0]["text"], converted) == ('{"amount": 1200}', [12, 12])


@pytest.mark.parametrize("by_tool", [False, True])
async def test_verdicts_outlast_the_data_that_they_were_based_on(by_tool):
    async def solve(run, task):
        order = await ReActAgent.solve(None, run, task)
        await run.human("Buy it?")
        return order

    replies = [call("Finish", answer=ORDER % sku) if by_tool else ORDER % sku for sku in "BA"]
    _, session = await sent(agent_of(solve, *replies, output_type=Order))
    stock.symmetric_difference_update("AB")
    for order in ((await session.approve()).output, session.result.output):
        assert (order.sku, order.refund.amount) == ("A", 1200)
    await session.replay()


@pytest.mark.parametrize(("returned", "restated"), [("A", []), ("B", ['"A"'])])
async def test_the_verdict_on_a_sub_agents_own_value_is_kept(returned, restated):
    async def solve(run, task):
        return returned

    inner = agent_of(solve, *restated, output_type=Sku)

    class Outer(AgentBase):
        def run(self, text):
            return inner.run(text) + MinimalAgent("b", self.llm).run(text)

    result, session = await sent(Outer("a", ScriptedLLMBackend(["!"])))
    assert result.text == "A!"
    stock.symmetric_difference_update("AB")
    await session.replay()


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        ('{"number": "AK1", "date": "Jan 10"}', "Flight.date: Input should be a valid date"),
        ('{"number": "AK1"}', "Flight.date: Field required"),
        ('{"flight": "AK1"}', "NoFlight has only these keys: reason"),
    ],
)
@pytest.mark.parametrize(("kind", "form"), [(Flight | NoFlight, "%s"), (Trip, '{"legs": [%s]}')])
def test_a_union_does_not_swallow_a_bad_answer(kind, form, bad, fault):
    good = '{"number": "AK1", "date": "2025-01-10", "price": 5}'
    backend = ScriptedLLMBackend([form % bad, form % good])
    answer = MinimalAgent("a", backend, output_type=kind).run("go")
    assert getattr(answer, "legs", [answer])[0].date == datetime.date(2025, 1, 10)
    assert fault in backend.calls[1]["messages"][-1]["content"]


@pytest.mark.parametrize("reply", ["{}", '{"reason": "full", "number": null, "sorry": true}'])
def test_the_other_class_of_a_union_can_still_be_the_answer(reply):
    agent = MinimalAgent("a", ScriptedLLMBackend([reply]), output_type=Flight | NoFlight)
    assert type(agent.run("go")) is NoFlight


async def test_a_stream_takes_back_a_reply_that_did_not_fit_its_type():
    agent, _ = scripted(['"one"', "1"])
    stream = agent.session().stream("go", output_type=int)
    kinds = [item.type async for item in stream if item.type in ("text_delta", "retrying")]
    assert kinds == ["text_delta", "retrying", "text_delta"]
