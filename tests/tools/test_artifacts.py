import re
from types import SimpleNamespace

from minimal_agents.tools.artifacts import read_artifact

TEXT = '"\n' * 6_000 + "Needle" + "好" * 6_000


async def read(**arguments):
    context = SimpleNamespace(artifact={"a": TEXT}.get, idempotency_key="")
    return await read_artifact.execute_call(arguments, context)


async def test_pages_fit_the_budget_and_add_up_to_the_whole():
    pages, onward = [], ["0"]
    while onward:
        response = await read(name="a", offset=int(onward[0]))
        assert len(response.to_message()) <= read_artifact.max_output
        page, _, note = response.text.rpartition("\n")
        pages.append(page)
        onward = re.findall(r"offset=(\d+)", note)
    assert "".join(pages) == TEXT


async def test_find_jumps_to_the_text():
    assert "Needle" in (await read(name="a", find="needle")).text
    assert "does not occur" in (await read(name="a", find="thread")).text


async def test_a_wrong_name_or_offset_is_an_error():
    assert (await read(name="b")).error_info["code"] == "not_found"
    assert (await read(name="a", offset=10**6)).error_info["code"] == "invalid_input"
