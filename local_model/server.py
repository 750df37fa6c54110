"""The server's process: `server.py MODEL PORT THREADS [TEMPLATE]`. It prints its address once it is ready."""

import os
import sys
from pathlib import Path

import xllamacpp  # type: ignore[import-untyped]


def main(model: str, port: str, threads: str, template: str | None = None) -> None:
    settings = xllamacpp.CommonParams()
    settings.model.path = model
    settings.model_alias = {"local"}
    settings.hostnames = ["127.0.0.1"]
    settings.port = int(port)
    settings.cors_origins = "localhost"
    settings.offline = True
    settings.ui = False
    settings.n_ctx = 4096
    settings.n_parallel = 1
    settings.cpuparams.n_threads = settings.cpuparams_batch.n_threads = int(threads)
    settings.use_jinja = True
    if template:
        settings.chat_template = Path(template).read_text(encoding="utf-8")
    server = xllamacpp.Server(settings)
    print(server.listening_address, flush=True)
    # The launcher holds the other end of this pipe, and the system closes it however the launcher dies.
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
