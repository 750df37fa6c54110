"""The OpenAPI document, held against the server by schemathesis."""

import asyncio
import shutil
import sys
from pathlib import Path

import pytest

from plait import Chain
from plait.stores import MemoryStore
from tests.serve.graphs import support

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


async def test_the_schema_has_the_graphs_types_and_only_what_is_offered(served):
    document = (await (await served(support())).get("/openapi.json")).json()
    assert set(document["paths"]) == {"/invoke", "/stream", "/health"}
    assert document["components"]["schemas"]["Ticket"]["required"] == ["customer", "message", "amount"]


async def test_an_output_with_no_json_form_is_a_fault_and_no_result(served, caplog):
    class Odd:
        pass

    async def make(text: str) -> Odd:
        return Odd()

    http = await served(Chain[str, Odd]().then(make).compile())
    assert (await http.get("/openapi.json")).status_code == 200
    assert (await http.post("/invoke", json={"input": ""})).status_code == 500
    assert [data async for _, data in http.events("/stream", {"input": ""})][-1]["status"] == "failed"
    assert "cannot be written as JSON: it holds a value of type Odd" in caplog.text


async def test_a_pause_fits_the_schema_for_the_operator_too(served):
    http = await served(support(store=MemoryStore()), operator=True)
    given = {"input": {"customer": "Ada", "message": "", "amount": 500}}
    (question,) = [data async for _, data in http.events("/operator/runs", given)][-1]["interrupts"]
    assert (
        question.keys()
        == (await http.get("/openapi.json")).json()["components"]["schemas"]["Question"]["properties"].keys()
    )


async def test_schemathesis_finds_no_server_error_and_no_reply_outside_the_schema(served, tmp_path):
    if not (program := shutil.which("schemathesis", path=Path(sys.executable).parent)):
        pytest.skip("pip install schemathesis")
    http = await served(support(store=MemoryStore()), operator=True)
    options = ["--checks", CHECKS, "--max-examples", "8", "--seed", "1", "--generation-database", "none"]
    process = await asyncio.create_subprocess_exec(
        program, "run", str(http.base_url.join("/openapi.json")), *options, stdout=-1, stderr=-2, cwd=tmp_path
    )
    report, _ = await process.communicate()
    assert process.returncode == 0, report.decode()
