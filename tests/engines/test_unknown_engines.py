"""A program that is not one of the known engines is refused, never half understood."""

import pytest
from support.harness import cli

import inferenceos
from inferenceos.errors import EngineFailure


@pytest.mark.parametrize(
    ("usage", "said"),
    [
        ("usage: vllm serve MODEL", "not an engine that InferenceOS knows"),
        ("  -rtr, --run-time-repack  repack tensors", "name the program itself"),
    ],
)
def test_another_program_is_refused_by_name(tmp_path, tiny, usage, said):
    (program := tmp_path / "llama-server").write_text(f"#!/bin/sh\necho '{usage}'\n")
    program.chmod(0o755)
    refusal = cli("start", "--port", 0, "--engine", program, "--model", tiny, status=2).stderr
    assert (said in refusal, str(program) in refusal) == (True, True)


@pytest.mark.parametrize(
    ("fault", "said"), [("no key", "without its key"), ("other log", "log is not llama-server's")]
)
def test_an_engine_that_ignores_its_key_or_logs_otherwise_is_never_served(standin, fault, said):
    with (
        pytest.raises(EngineFailure, match=said),
        inferenceos.serve(**standin({"fault": fault}), port=0),
    ):
        pass


@pytest.mark.parametrize("fault", ["loses one log", "loses one port"])
def test_a_load_that_lost_its_log_or_its_port_is_repeated(standin, fault):
    with inferenceos.serve(**standin({"fault": fault}), port=0) as service:
        assert service.remote().status().loaded.micro_batch == 512
