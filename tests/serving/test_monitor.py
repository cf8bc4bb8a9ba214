import json
from pathlib import Path

import chaos
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import User, cli, cli_json, running, save, served

import inferenceos
from inferenceos.serving.slowdown import Point, SpeedWatch
from inferenceos.serving.traffic import Sample
from inferenceos.settings import load_settings
from inferenceos.workflows import monitor as monitoring
from inferenceos.workflows.baseline import baseline


class LeavingUser(User):
    """Presses Ctrl+C once a proposal has ended."""

    def status(self, text, seconds_left=None):
        if any(line.startswith(("Kept", "Not ", "Reverted", "Reloaded")) for line in self.heard):
            raise KeyboardInterrupt


def watched(speeds, depth=100):
    watch = SpeedWatch([Point(100, 0.01), Point(120, 0.005)], lasting_seconds=20)
    for n, speed in enumerate(speeds):
        watch.add(Sample(number=n, at=5 * n, depth=depth, token_seconds=1 / speed, seconds=1))
    return watch.slowdown


@given(st.lists(st.floats(76, 500), max_size=30), st.lists(st.floats(1, 74), max_size=4))
def test_only_a_slowdown_of_a_quarter_that_persists_counts(fast, dip):
    assert watched([*dip, 100, *fast, *dip]) is None
    assert watched([*fast, *[74] * 6]).expected == 100


def test_a_deeper_prompt_is_compared_only_with_its_like():
    assert watched([40] * 20, depth=8000) is None
    assert watched([40] * 5 + [20] * 6, depth=8000).expected == 40


@pytest.mark.parametrize("approves", [True, False])
def test_a_slowdown_is_noticed_proposed_and_fixed_only_on_approval(standin, monkeypatch, approves):
    options, flags = (
        standin({"token_ms": 0.5}, {"when": "--threads 500", "slows": 4}),
        ["-t", "500"],
    )
    settings = load_settings(**options, slowdown_seconds=0)
    # Whatever the pause would cost, it is worth proposing.
    monkeypatch.setattr(monitoring, "_PAYBACK_SECONDS", 1e12)
    baseline(settings, flags, User())
    Path(options["engine"][0]).with_suffix(".slow").touch()
    with (
        inferenceos.serve(**options, flags=flags, port=0) as service,
        chaos.streaming_clients(service.ready, 1) as answers,
    ):
        (proposal,) = monitoring.monitor(settings, [], LeavingUser(*["Hold"] * approves)).proposals
        now = service.supervisor.status()
    assert all(answers)
    assert proposal.finding.id == "too_many_threads"
    assert proposal.outcome == ("kept" if approves else "not approved")
    assert (now.engine.pid != service.ready.engine_pid) == approves
    if approves:
        assert served(options)[0].setup == now.served.setup != service.ready.setup
        assert cli_json("rollback", "--yes")["setup"]["settings"] == {"threads": 500}


def test_monitor_starts_a_service_if_none_runs_and_never_approves_by_itself(standin, tiny):
    given = ["--engine", standin()["engine"][0], "--model", tiny, "--port", 0, "--duration", 0.1]
    assert "Timed 0 answers" in cli("monitor", *given).stdout
    assert "never automatic" in cli("monitor", "--approval", "accept", status=2).stderr


def test_rollback_goes_back_one_change_at_a_time_and_reloads_a_running_service(standin):
    options = standin()
    save(options, {"threads": 1})
    save(options, {"micro_batch": 64})
    assert not cli_json("rollback")["rolled_back"]
    with inferenceos.serve(**options, port=0) as service:
        assert service.ready.url in cli("rollback", "--yes").stdout
        assert service.supervisor.status().served.setup.settings == (("threads", 1),)
    assert served(options)[0].tuned
    assert cli_json("rollback", "--yes")["pace"]["generating"] > 0
    ready, _ = served(options)
    assert (ready.setup.settings, ready.tuned) == ((), False)
    assert "No applied change" in cli("rollback", "--yes", status=1).stderr
    states = [each["state"] for each in cli_json("knowledge")["setups"]]
    assert states == ["restored, in use", "restored, replaced", "rolled back", "rolled back"]
    assert "rolled back" in cli("knowledge").stdout


def test_a_rollback_to_a_setup_that_no_longer_runs_changes_nothing(standin):
    save(
        options := standin({"fault": "no load"}, {"when": "--threads", "fault": None}),
        {"threads": 1},
    )
    assert "nothing changed" in cli("rollback", "--yes", status=1).stderr
    assert served(options)[0].setup.get("threads") == 1


def test_optimize_writes_a_deployment_that_is_served_exactly(standin, tiny, tmp_path):
    options = standin({"when": "--flash-attn off", "token_ms": 0.4})
    given = ["--engine", options["engine"][0], "--model", tiny, "--workload", "chat"]
    result = cli_json("optimize", *given, "--effort", "quick")
    assert (result["outcome"], result["saved"]) == ("improved", False)
    assert result["payoff"]["break_even_requests"] > 0
    path = Path(result["deployment"])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    with running("serve", "--deployment", path, "--port", 0, "--json") as process:
        assert json.loads(process.stdout.readline())["setup"] == result["setup"]
    tiny.write_bytes(tiny.read_bytes()[:-1] + b"x")
    assert "stale" in cli("serve", "--deployment", path, "--port", 0, status=2).stderr


def test_the_monitor_does_not_replace_a_setup_that_was_saved_meanwhile(standin, monkeypatch):
    options = standin({"token_ms": 0.5}, {"when": "--threads 500", "slows": 4})
    monkeypatch.setattr(monitoring, "_PAYBACK_SECONDS", 1e12)
    settings = load_settings(**options, slowdown_seconds=0)
    baseline(settings, ["-t", "500"], User())
    Path(options["engine"][0]).with_suffix(".slow").touch()
    with (
        inferenceos.serve(**options, flags=["-t", "500"], port=0) as service,
        chaos.streaming_clients(service.ready, 1),
    ):
        newer = save(options, {"micro_batch": 64})
        (proposal,) = monitoring.monitor(settings, [], LeavingUser("Hold")).proposals
    assert (proposal.outcome, served(options)[0].setup) == ("kept", newer.setup)
