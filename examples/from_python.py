"""Diagnoses, tunes and serves a model: python examples/from_python.py MODEL"""

import sys
from pathlib import Path

import httpx

import inferenceos

model = sys.argv[1]
print(inferenceos.diagnose(model=model).summary)

result = inferenceos.tune(model=model, effort="quick", yes=True)
print(result.outcome, result.speedup)

with inferenceos.serve(model=model, port=0) as service:
    answer = httpx.post(
        f"{service.ready.url}/v1/chat/completions",
        headers={"Authorization": f"Bearer {Path(service.ready.key_file).read_text()}"},
        json={
            "messages": [{"role": "user", "content": "What is the capital of France?"}],
            "max_tokens": 16,
        },
        timeout=600,
        trust_env=False,
    )
    print(answer.text)
