"""Downloading a model once, and keeping it in the form that the server reads."""

import sys
from pathlib import Path
from typing import Literal, get_args

Size = Literal["135M", "360M", "1.7B"]
SIZES: tuple[Size, ...] = get_args(Size)

_DOWNLOADS = {"135M": "270 MB", "360M": "720 MB", "1.7B": "3.4 GB"}
_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


class LocalModelError(Exception):
    """The local model could not be fetched or started."""


def model_file(size: Size) -> Path:
    """The model as a GGUF file in Hugging Face's cache folder (`HF_HOME`), made first if it is not there."""
    from filelock import FileLock
    from huggingface_hub import cached_assets_path

    file = cached_assets_path("plait", "local-model") / f"SmolLM2-{size}-Instruct-Q8_0.gguf"
    if file.exists():
        return file
    print(f"Fetching SmolLM2-{size} ({_DOWNLOADS[size]}, once) into {file.parent}", file=sys.stderr)
    with FileLock(f"{file}.lock"):
        if not file.exists():  # another process may have made it while this one waited
            from local_model.conversion import convert

            unfinished = Path(f"{file}.part")
            convert(_download(size), unfinished)
            unfinished.replace(file)
    return file


def _download(size: Size) -> Path:
    from huggingface_hub import hf_hub_download

    repository = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    try:
        files = [hf_hub_download(repository, name) for name in _FILES]
    except Exception as error:
        raise LocalModelError(f"could not download {repository}; check the network and try again: {error}") from error
    return Path(files[0]).parent
