"""Every Python example in the README and the docs is run, and what it prints is compared with the text after it.

The examples of a page run in order, in one namespace, in a new process and an empty folder.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [page for page in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\s*^```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE)
SERVICES = {"MODEL_URL": "model_url", "DATABASE_URL": "postgres_url", "TEMPORAL_ADDRESS": "temporal_address"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_print_what_the_page_says(page, request, tmp_path):
    text = page.read_text()
    if "FastEmbedder(" in "".join(match[1] for match in EXAMPLE.finditer(text)):
        request.getfixturevalue("local_embedder")
    services = {name: request.getfixturevalue(fixture) for name, fixture in SERVICES.items() if f'"{name}"]' in text}
    environment = os.environ | services | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-P", __file__, page], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def run_page(page):
    import ast
    import asyncio
    import contextlib
    import inspect
    import io
    import types

    text, module = page.read_text(), types.ModuleType("example")
    sys.modules[module.__name__] = module
    with asyncio.Runner() as runner:
        for match in EXAMPLE.finditer(text):
            source = "\n" * text.count("\n", 0, match.start(1)) + match[1]
            code = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                if inspect.iscoroutine(result := eval(code, vars(module))):
                    runner.run(result)
            lines = [line.rstrip() for line in printed.getvalue().rstrip().splitlines()]
            if match[2] is not None and lines != match[2].rstrip().splitlines():
                sys.exit(f"{match[1]}\nprinted:\n{printed.getvalue()}\nand the page says:\n{match[2]}")


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
