import ast
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from faults import busy_neighbour
from support.harness import cli_json

import inferenceos
from inferenceos.cli.terminal import Terminal
from inferenceos.diagnosis.findings import Finding
from inferenceos.diagnosis.others import SUGGESTIONS, Identity, Period, Use, attribute
from inferenceos.workflows.diagnose.external import External

BIG, SMALL = Identity(1, 0, "big"), Identity(2, 0, "[red]\x1b[2J")
CONTENTION = Finding.model_construct(id="cpu_contention")


def test_blame_is_in_proportion_and_only_for_a_diagnosed_bottleneck():
    periods = [Period(10, {BIG: Use(1.5), SMALL: Use(0.5)})] * 4
    assert [each.share for each in attribute(periods, [CONTENTION])] == [0.75, 0.25]
    assert [each.suggestions for each in attribute(periods, [])] == [(), ()]


@pytest.mark.parametrize(("quiet_speed", "blamed"), [(30, True), (10, False)])
def test_busy_and_quiet_spells_decide_where_both_occur(quiet_speed, blamed):
    periods = [Period(10, {BIG: Use(1)}), Period(quiet_speed, {BIG: Use(0)})] * 3
    (program,) = attribute(periods, [CONTENTION])
    assert (program.slowdown, bool(program.suggestions)) == (quiet_speed / 10, blamed)


def test_a_busy_neighbour_is_named_and_left_alone(engine, starter, home):
    with busy_neighbour() as neighbour:
        process = psutil.Process(neighbour.pid)
        before = process.nice()
        given = ["--model", starter.path, "--engine", engine.program, "--context", 512]
        result = cli_json("external", "--duration", 2, "--approval", "accept", *given)
        assert (process.nice(), process.status()) == (before, psutil.STATUS_RUNNING)
    programs = {each["pid"]: each for each in result["programs"]}
    assert programs[neighbour.pid]["cpus"] > 0.1
    # Our own engine has exited by now, which tells it from any other that this machine runs.
    ended = [each["name"] for each in programs.values() if not psutil.pid_exists(each["pid"])]
    large = [p["name"] for p in programs.values() if p["memory_bytes"] > starter.weight_bytes]
    assert not any("llama" in name for name in set(ended) & set(large))
    stored = [each["detail"] for each in cli_json("knowledge")["events"]]
    assert sorted(stored, key=str) == sorted(result["intents"], key=str)
    assert not any(b"while True" in p.read_bytes() for p in home.rglob("*") if p.is_file())


def test_no_code_acts_on_a_process_except_where_it_is_our_own_child():
    acts = "kill killpg terminate suspend resume send_signal nice ionice rlimit setpriority".split()
    acts += "sched_setaffinity TerminateProcess SetPriorityClass SetProcessInformation".split()
    root, found = Path(inferenceos.__file__).parent, set()
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Attribute) and node.attr in acts:
                found.add(path.relative_to(root).as_posix())
    assert found == {
        "engines/process.py",
        "machine/gpus.py",
        "machine/windows/jobs.py",
        "serving/supervisor.py",
        "workflows/verify/serving.py",
    }


def test_a_programs_name_cannot_drive_the_terminal(capsys):
    programs = attribute([Period(10, {SMALL: Use(1)})], [CONTENTION])
    result = External.model_construct(
        programs=programs,
        suggestions={key: card.text for key, card in SUGGESTIONS.items()},
        diagnosis=SimpleNamespace(summary=""),
    )
    Terminal(results_to_stderr=False).show(result)
    assert "For [red]\\x1b[2J, you could" in capsys.readouterr().out
