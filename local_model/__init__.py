"""A real chat model on this machine, for the examples and the tests. It needs no key and no GPU.

    with serve("360M") as base_url:
        model = OpenAIChat("local", base_url=base_url)

`AnthropicChat` takes the same URL. `python -m local_model` serves one by hand.
"""

from local_model.launcher import serve
from local_model.weights import SIZES, LocalModelError, Size

__all__ = ["SIZES", "LocalModelError", "Size", "serve"]
