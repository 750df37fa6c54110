"""Converting a SmolLM2 checkpoint from safetensors to 8-bit GGUF, without PyTorch."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm  # type: ignore[import-untyped]

_EIGHT_BITS = gguf.GGMLQuantizationType.Q8_0


def convert(checkpoint: Path, target: Path) -> None:
    """Write the model in the folder `checkpoint` to the file `target`."""
    config = _read_json(checkpoint / "config.json")
    writer = gguf.GGUFWriter(target, "llama")
    try:
        _add_architecture(writer, config)
        _add_tokenizer(writer, config, checkpoint)
        _add_tensors(writer, config, checkpoint / "model.safetensors")
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(float(config["rope_theta"]))


def _add_tokenizer(writer: gguf.GGUFWriter, config: dict[str, Any], checkpoint: Path) -> None:
    tokenizer = _read_json(checkpoint / "tokenizer.json")
    tokens = {id: token for token, id in tokenizer["model"]["vocab"].items()}
    controls = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    ids = range(len(tokens))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([tokens[id] for id in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if id in controls else gguf.TokenType.NORMAL for id in ids])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(_read_json(checkpoint / "tokenizer_config.json")["chat_template"])


def _add_tensors(writer: gguf.GGUFWriter, config: dict[str, Any], file: Path) -> None:
    # A safetensors file is the length of a JSON table, the table, and the data. Its own library cannot give NumPy
    # these tensors, since NumPy has no bfloat16.
    content = np.memmap(file, mode="r")
    data_start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    table = json.loads(content[8:data_start].tobytes())
    table.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, entry in tqdm(table.items(), desc="Converting", unit="tensor", mininterval=1):
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} in {file} is {entry['dtype']}, and only BF16 can be converted")
        start, end = entry["data_offsets"]
        upper_halves = np.frombuffer(content[data_start + start : data_start + end], "<u2")
        tensor = (upper_halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
        if heads := rotated_heads.get(name.split(".")[-2]):
            tensor = _interleave_halves(tensor, heads)
        gguf_name = names[name.removesuffix(".weight")] + ".weight"
        if tensor.ndim == 1:
            writer.add_tensor(gguf_name, tensor)
        else:
            writer.add_tensor(gguf_name, gguf.quantize(tensor, _EIGHT_BITS), raw_dtype=_EIGHT_BITS)


def _interleave_halves(weights: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Transformers rotates row i of a head with the row half a head away; llama.cpp rotates neighbouring rows."""
    rows, columns = weights.shape
    return weights.reshape(heads, 2, -1, columns).transpose(0, 2, 1, 3).reshape(rows, columns)


def _read_json(file: Path) -> Any:
    return json.loads(file.read_bytes())
