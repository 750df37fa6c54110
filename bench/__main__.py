"""Run the benchmarks, each in a process of its own: `python -m bench [NAME ...]`. It fails if a target is missed."""

import subprocess
import sys
from pathlib import Path

names = sys.argv[1:] or sorted(file.stem for file in Path(__file__).parent.glob("[!_]*.py"))
missed = []
for name in names:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"bench.{name}"], check=False).returncode:
        missed.append(name)
sys.exit(f"\nshort of a target: {', '.join(missed)}" if missed else 0)
