from pathlib import Path

import pytest

from minimal_agents.contracts.errors import ConfigError
from minimal_agents.providers.embedded.weights import (
    DEFAULT,
    FALLBACK,
    SMALLER_FALLBACK,
    choose_gguf,
    locate,
)

LOCATE = """
import sys
from minimal_agents.contracts.errors import AgentError
from minimal_agents.providers.embedded.weights import locate
try:
    print(locate(sys.argv[1])[1], end="")
except AgentError as error:
    sys.exit(str(error))
"""
DIE_WHILE_WRITING = "import gguf, os; gguf.GGUFWriter.write_tensors_to_file = lambda _: os._exit(9)"
FILES = [
    "m-Q8_0.gguf",
    "m-Q4_K_M.gguf",
    "mmproj-F16.gguf",
    "big/m-F16-00002-of-00002.gguf",
    "big/m-F16-00001-of-00002.gguf",
]


def test_a_download_states_its_size_and_then_needs_no_network(hub, python):
    hub.repositories["test/ready"] = {"m-Q4_K_M.gguf": b"GGUF" * 5_000_000}
    path, news = python(LOCATE, "test/ready").communicate()
    assert "0.02 GB" in news
    assert Path(path).stat().st_size == 20_000_000
    assert all("test/ready" in path for _, path in hub.requests)
    hub.requests.clear()
    assert python(LOCATE, "test/ready").communicate() == (path, "")
    assert not hub.requests


def test_a_refused_default_falls_back_says_so_and_is_remembered(hub, python, tiny_llama):
    hub.repositories[FALLBACK] = tiny_llama
    path, news = python(LOCATE, "").communicate()
    assert f"refused {DEFAULT}" in news
    assert Path(path).read_bytes().startswith(b"GGUF")
    hub.requests.clear()
    again, news = python(LOCATE, "").communicate()
    assert again == path and FALLBACK in news and not hub.requests


def test_a_machine_that_fell_back_to_the_smaller_model_keeps_it_with_no_download(
    hub, python, tiny_llama
):
    assert FALLBACK in python(LOCATE, "").communicate()[1]  # the hub refuses both
    hub.repositories |= {SMALLER_FALLBACK: tiny_llama, FALLBACK: tiny_llama}
    smaller, _ = python(LOCATE, SMALLER_FALLBACK).communicate()
    hub.requests.clear()
    path, news = python(LOCATE, "").communicate()
    assert path == smaller and f"name local:{FALLBACK}" in news and not hub.requests
    better, _ = python(LOCATE, FALLBACK).communicate()
    assert python(LOCATE, "").communicate()[0] == better != smaller


def test_the_default_is_used_where_the_hub_has_it(hub, python):
    hub.repositories[DEFAULT.partition(":")[0]] = {"q-Q4_K_M.gguf": b"GGUF", "q-Q8_0.gguf": b""}
    assert python(LOCATE, "").communicate()[0].endswith("q-Q4_K_M.gguf")


def test_a_killed_conversion_is_done_again(python, tmp_path):
    killed = python(DIE_WHILE_WRITING + LOCATE, "test/tiny")
    killed.communicate()
    assert killed.returncode == 9 and not list(tmp_path.rglob("*.gguf"))
    path, news = python(LOCATE, "test/tiny").communicate()
    assert "Converting" in news and Path(path).is_file()
    assert not list(tmp_path.rglob("*.partial"))


def test_two_processes_at_once_convert_once(python):
    both = [python(LOCATE, "test/tiny") for _ in range(2)]
    (first, news), (second, more) = (process.communicate() for process in both)
    assert first == second and Path(first).is_file()
    assert (news + more).count("Converting test/tiny") == 1


def test_another_architecture_is_refused_before_its_weights_download(hub, python):
    hub.repositories["test/tiny"]["config.json"] = b'{"model_type": "bert"}'
    assert "architecture is bert" in python(LOCATE, "test/tiny").communicate()[1]
    assert not any("safetensors" in path for _, path in hub.requests)


def test_an_unknown_repository_is_one_line(python):
    (line,) = python(LOCATE, "test/absent").communicate()[1].splitlines()
    assert "refused test/absent" in line and "Check the name" in line


@pytest.mark.parametrize("source", ["absent.gguf", "models/absent.gguf", "/no/such/file", "word"])
def test_a_missing_file_is_not_taken_for_a_repository(source):
    with pytest.raises(ConfigError, match="no model file"):
        locate(source)


@pytest.mark.parametrize(
    ("choice", "chosen"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        ("q8_0", ["m-Q8_0.gguf"]),
        ("m-Q8_0.gguf", ["m-Q8_0.gguf"]),
        ("F16", sorted(FILES[-2:])),
    ],
)
def test_a_file_is_chosen_by_name_or_quantisation(choice, chosen):
    assert choose_gguf("a/b", FILES, choice) == chosen


def test_an_absent_quantisation_lists_what_there_is():
    with pytest.raises(ConfigError, match=r"no Q2_K file.*m-Q8_0\.gguf"):
        choose_gguf("a/b", FILES, "Q2_K")
