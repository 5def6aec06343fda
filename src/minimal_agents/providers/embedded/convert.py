"""Converts Llama or SmolLM3 safetensors to one quantised GGUF file, with numpy alone."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ...contracts.errors import ConfigError

QUANTISATIONS = ("Q4_0", "Q8_0")
_SMALL_MODEL = 1e9  # parameters; below this, four bits cost much accuracy and save little time
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_Type = gguf.GGMLQuantizationType


class _Family(NamedTuple):
    architecture: gguf.MODEL_ARCH
    splitting: list[str]  # the steps of the pre-tokenizer in tokenizer.json
    pre_tokenizer: str  # llama.cpp's name for those steps


_FAMILIES = {  # by `model_type`
    "llama": _Family(gguf.MODEL_ARCH.LLAMA, ["Digits", "ByteLevel"], "smollm"),
    "smollm3": _Family(gguf.MODEL_ARCH.SMOLLM3, ["Split", "ByteLevel"], "smaug-bpe"),
}


def check_convertible(folder: Path, name: str) -> None:
    """Raise `ConfigError` for an unsupported model, using only its small JSON files."""
    config, tokenizer = _json(folder / "config.json"), _json(folder / "tokenizer.json")
    splitter = tokenizer.get("pre_tokenizer") or {}
    steps = [step.get("type") for step in splitter.get("pretokenizers", ())]
    if not (family := _FAMILIES.get(config.get("model_type", ""))):
        problem = f"its architecture is {config.get('model_type')}, not {' or '.join(_FAMILIES)}"
    elif config.get("rope_scaling"):
        problem = "it scales its position encoding"
    elif config.get("no_rope_layer_interval", 4) != 4:  # which llama.cpp assumes for SmolLM3
        problem = "it leaves out the position encoding in other layers than SmolLM3"
    elif steps != family.splitting:
        problem = "its tokenizer is not of SmolLM's kind"
    elif not _chat_template(folder):
        problem = "it has no chat template"
    else:
        return
    raise ConfigError(f"Cannot convert {name}: {problem}. Name a GGUF repository or file instead.")


def convert(folder: Path, target: Path, quantisation: str = "") -> None:
    """Write the model in `folder` to `target`. The default quantisation depends on its size."""
    config = _json(folder / "config.json")
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    tensors = dict(pair for file in sorted(folder.glob("*.safetensors")) for pair in _read(file))
    small = sum(tensor.size for tensor in tensors.values()) < _SMALL_MODEL
    kind = gguf.GGMLQuantizationType[quantisation or ("Q8_0" if small else "Q4_0")]
    family = _FAMILIES[config["model_type"]]
    names = gguf.get_tensor_name_map(family.architecture, config["num_hidden_layers"])

    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[family.architecture])
    _describe_shape(writer, config)
    _describe_sampling(writer, _json(folder / "generation_config.json"))
    _describe_tokenizer(writer, folder, config)
    for stored_name, stored in tqdm(tensors.items(), "Converting", unit="tensor", disable=None):
        if name := names.get_name(stored_name, try_suffixes=(".weight", ".bias")):
            weights = _as_float(stored)
            if ".attn_q." in name:
                weights = _interleave(weights, config["num_attention_heads"])
            elif ".attn_k." in name:
                weights = _interleave(weights, config["num_key_value_heads"])
            own = _Type.F32 if weights.ndim == 1 else kind if name.startswith("blk") else _Type.Q8_0
            writer.add_tensor(name, gguf.quants.quantize(weights, own), raw_dtype=own)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _chat_template(folder: Path) -> str:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text("utf-8")
    template = _json(folder / "tokenizer_config.json").get("chat_template")
    return template if isinstance(template, str) else ""


def _read(file: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    """A safetensors file is a length, a JSON header of that length, and the raw numbers."""
    raw = np.memmap(file, mode="r")
    start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    header = json.loads(raw[8:start].tobytes())
    header.pop("__metadata__", None)
    for name, entry in header.items():
        first, last = entry["data_offsets"]
        numbers = raw[start + first : start + last].view(_STORED_AS[entry["dtype"]])
        yield name, np.asarray(numbers).reshape(entry["shape"])


def _as_float(stored: NDArray[Any]) -> NDArray[np.float32]:
    if stored.dtype == np.uint16:  # bfloat16, which numpy lacks, is the top half of a float32
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)


def _interleave(weights: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """transformers rotates the two halves of a head, and llama.cpp its neighbouring pairs."""
    return weights.reshape(heads, 2, -1, *weights.shape[1:]).swapaxes(1, 2).reshape(weights.shape)


def _describe_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(config.get("rope_parameters", config).get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _describe_sampling(writer: gguf.GGUFWriter, advice: dict[str, Any]) -> None:
    """Store the maker's sampling values, which llama.cpp uses where a request has none."""
    for name, add in (
        ("temperature", writer.add_sampling_temp),
        ("top_p", writer.add_sampling_top_p),
        ("top_k", writer.add_sampling_top_k),
        ("min_p", writer.add_sampling_min_p),
        ("repetition_penalty", writer.add_sampling_penalty_repeat),
    ):
        if advice.get(name) is not None:
            add(advice[name])


def _describe_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = _json(folder / "tokenizer.json")
    kinds = gguf.TokenType
    tokens = [(f"[PAD{number}]", kinds.UNUSED) for number in range(config["vocab_size"])]
    for text, number in tokenizer["model"]["vocab"].items():
        tokens[number] = text, kinds.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_FAMILIES[config["model_type"]].pre_tokenizer)
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_chat_template(folder))
