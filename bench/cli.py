"""CPU time for `plait --help`, beside that for `python -c "import asyncio"`: `python -m bench cli`."""

import os
import resource
import subprocess
import sys

ROUNDS = 15
TARGET = 4
COMMANDS = {'python -c "import asyncio"': ["-c", "import asyncio"], "plait --help": ["-m", "plait", "--help"]}


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def milliseconds(arguments: list[str]) -> float:
    # An installed package has its bytecode, so the first round must be allowed to write it.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    before = children_seconds()
    subprocess.run([sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL, check=True)
    return (children_seconds() - before) * 1000


def main() -> None:
    rounds = [[milliseconds(arguments) for arguments in COMMANDS.values()] for _ in range(ROUNDS)]
    best = [min(times) for times in zip(*rounds, strict=True)]
    print(f"{'ms of CPU':>38}{'ratio':>7}")
    for name, time in zip(COMMANDS, best, strict=True):
        print(f"{name:<28}{time:>10.1f}{time / best[0]:>7.2f}")
    print(f"the target is a ratio of at most {TARGET}")
    if best[1] > TARGET * best[0]:
        raise SystemExit(f"the ratio is above the target, {TARGET}")


if __name__ == "__main__":
    main()
