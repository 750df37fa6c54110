"""Starting and stopping the server's process."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from local_model.weights import SIZES, LocalModelError, Size, model_file

_HERE = Path(__file__).parent


@contextmanager
def serve(size: Size = "360M", *, port: int = 0, threads: int | None = None) -> Iterator[str]:
    """Serve SmolLM2-Instruct on 127.0.0.1, and give its base URL, which ends in `/v1`. Only "1.7B" calls tools.

    The first use of a size downloads and converts it. The server ends with the block, or with this process.
    """
    if size not in SIZES:
        raise LocalModelError(f"there is no local model of size {size!r}; use one of {', '.join(SIZES)}")
    # llama.cpp's threads spin while they wait for each other, so using every processor of a busy machine is far slower.
    threads = threads or max(1, (os.cpu_count() or 1) // 2)
    command = [sys.executable, str(_HERE / "server.py"), str(model_file(size)), str(port), str(threads)]
    if size == "1.7B":
        command.append(str(_HERE / "tools.jinja"))
    print(f"Starting SmolLM2-{size}", file=sys.stderr)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, start_new_session=True
        ) as server,
    ):
        try:
            assert server.stdout is not None
            address = server.stdout.readline().strip()
            if not address:
                server.wait()
                log.seek(0)
                raise LocalModelError("the model's server did not start:\n" + "".join(log.readlines()[-10:]))
            yield f"{address}/v1"
        finally:
            server.kill()
