"""A request that ends the engine is refused, and every other request is still served."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
from support.harness import chat, client, eventually

import inferenceos
from inferenceos.errors import EngineFailure


def ask(service, text):
    """With the openai client's own two retries."""
    key = Path(service.ready.key_file).read_text()
    with openai.OpenAI(base_url=f"{service.ready.url}/v1", api_key=key) as caller:
        messages = [{"role": "user", "content": text}]
        create = caller.chat.completions.create
        stream = create(model="m", messages=messages, max_tokens=8, stream=True)
        return "".join(event.choices[0].delta.content for event in stream)


def test_crashing_requests_in_a_row_are_each_refused_and_the_service_goes_on(standin):
    with inferenceos.serve(**standin(), port=0) as service, client(service.ready) as http:
        for text in ("CRASH one", "CRASH two"):
            with pytest.raises(openai.UnprocessableEntityError) as refused:
                ask(service, text)
            assert refused.value.response.headers["x-should-retry"] == "false"
        assert [chat(http, f"CRASH {n}").status_code for n in range(2)] == [502, 502]
        assert "Paris" in ask(service, "France")
        engine = service.supervisor.engine
        with pytest.raises(openai.UnprocessableEntityError):
            ask(service, "CRASH one")
        assert service.supervisor.engine == engine


def test_a_request_that_hangs_the_engine_is_refused_too(standin):
    with inferenceos.serve(**standin(), port=0) as service, client(service.ready) as http:
        # Only the watch for hangs is impatient, so a slow machine still has time to load.
        supervisor = service.supervisor
        for _ in range(2):
            supervisor._liveness._stall_seconds = 0.5
            lost = supervisor.engine
            assert chat(http, "HANG").status_code == 502
            eventually(lambda lost=lost: supervisor.engine not in (lost, None))
        assert chat(http, "HANG").status_code == 422
        assert chat(http).is_success


def test_requests_beside_a_loss_succeed_on_their_retry(standin):
    with inferenceos.serve(**standin(), port=0) as service, ThreadPoolExecutor() as pool:
        for losses in range(1, 3):
            (engine := psutil.Process(service.supervisor.engine.pid)).suspend()
            answers = [pool.submit(ask, service, f"France {losses} {n}") for n in range(losses)]
            eventually(lambda count=losses: service.supervisor.traffic.in_flight == count)
            engine.kill()
            assert all("Paris" in answer.result() for answer in answers)


def test_a_request_beside_a_culprit_succeeds_and_only_the_culprit_is_refused(standin):
    with inferenceos.serve(**standin(), port=0) as service, ThreadPoolExecutor() as pool:
        (engine := psutil.Process(service.ready.engine_pid)).suspend()
        culprit, innocent = (pool.submit(ask, service, text) for text in ("CRASH", "France"))
        eventually(lambda: service.supervisor.traffic.in_flight == 2)
        engine.kill()
        assert "Paris" in innocent.result()
        assert culprit.exception().status_code == 422


def test_an_engine_that_can_answer_nothing_ends_the_service(standin):
    with inferenceos.serve(**standin({"fault": "crash"}), port=0) as service:
        with pytest.raises(openai.APIStatusError):
            ask(service, "France")
        with pytest.raises(EngineFailure, match="cannot answer any request"):
            service.wait()
