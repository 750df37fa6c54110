"""Serve a local model until Ctrl-C."""

import argparse
import sys
import threading

from local_model import SIZES, LocalModelError, serve

parser = argparse.ArgumentParser(prog="python -m local_model", description=__doc__)
parser.add_argument("size", nargs="?", choices=SIZES, default="360M", help="only 1.7B calls tools (default: 360M)")
parser.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: a free one)")
parser.add_argument("--threads", type=int, help="default: half of the processors")
arguments = parser.parse_args()

try:
    with serve(arguments.size, port=arguments.port, threads=arguments.threads) as base_url:
        print(base_url, flush=True)
        threading.Event().wait()
except KeyboardInterrupt:
    pass
except LocalModelError as error:
    sys.exit(str(error))
