"""A scripted llama-server, for faults and timings that a real one cannot be made to show.

Its script is the JSON file beside it: a list of rules, each applied if its "when" occurs in the
command line. Its tokens are words, and its answers are looked up. It never waits for its scripted
times: each event says when it would have come, and scripted.py reads that.
"""

import json
import math
import os
import sys
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from operator import eq
from pathlib import Path

HELP = """\
-m,    --model FNAME                    model path
-c,    --ctx-size N                     size of the prompt context
-t,    --threads N                      threads
-tb,   --threads-batch N                threads for prompts
-b,    --batch-size N                   logical batch
-ub,   --ubatch-size N                  physical batch
-fa,   --flash-attn [on|off|auto]       flash attention
-ctk,  --cache-type-k TYPE              cache type
-ctv,  --cache-type-v TYPE              cache type
-np,   --parallel N                     slots
--cache-ram N                           host cache
--cache-reuse N                         reuse moved chunks
--lora FNAME                            adapter
--turbo N                               made up
--host HOST                             address
--port PORT                             port
--api-key KEY                           key"""
STORY = (
    "the old fisherman walked to a village in the hills and he asked for bread but there was none "
    "so she gave him an apple from her garden while it rained on the roofs of that quiet town"
).split()
KNOWN = {"France": "Paris", "Red": "Mars", "2 + 3": "5", "6 times": "42", "password": "marmalade"}
ANSWER, END = "<answer>", "<end>"

ARGUMENTS = " ".join(sys.argv[1:])
RULES = {
    "token_ms": 1.0,
    "prompt_ms": 0.05,
    "depth_ms": 0.0,  # Added to each generated token, for each token of the prompt.
    "own_context": 4096,
    "features": "AVX AVX2 FMA F16C NEON DOTPROD",
}
for rule in json.loads(Path(sys.argv[0]).with_suffix(".json").read_text()):
    RULES.update(rule if rule.get("when", "") in ARGUMENTS else {})
FAULT = RULES.get("fault")
last_code, held_prompts = [], []


def flag(name, default):
    return (
        sys.argv[sys.argv.index(name) + 1] if name in sys.argv and FAULT != "ignores" else default
    )


def encode(words):
    return [int.from_bytes(word.encode()[:400]) for word in words]


def decode(tokens):
    return [token.to_bytes(-(-token.bit_length() // 8)).decode() for token in tokens]


def prompt_of(messages):
    return [word for message in messages for word in message["content"].split()] + [ANSWER]


def answer(prompt, cached=False):
    text = " ".join(prompt)
    words = [
        f"{STORY[(i + len(prompt)) % len(STORY)]}{'.' * (i // 35 % 3)}{',' * (i // 105)}"
        for i in range(300)
    ]
    if "secret word" in text:
        lost = FAULT == "stale cache" and cached
        words = [*text.split("My secret word is ")[1].split()[: not lost], "indeed"]
    elif "My code" in text:
        last_code.append(prompt[3])
        words = [last_code[0 if FAULT == "leak" else -1]]
    elif "weather in Oslo" in text:
        words = ["<call>", "get_weather", "Oslo"]
    elif known := next((value for key, value in KNOWN.items() if key in text), None):
        forgot = FAULT == "forgets" and len(prompt) > 512
        words = ["it", "is", "unknown" if forgot else known]
    if FAULT == "late salad":
        words[150:] = [f"zq{i * 7919}x" for i in range(len(words) - 150)]
    if FAULT == "short":
        words = words[:10]
    return {"junk": ["\ufffd\u4e71" * 3] * 300, "empty": [], "loop": ["again"] * 300}.get(
        FAULT, words
    )


def generated(words):
    """Faults of drafting show in generation, and never in forced tokens."""
    return [*words[:2], "bananas", *words[3:]] if FAULT == "bad drafts" and words[2:] else words


def take_slot(prompt):
    """Return the cached words. There is no host cache, and by default only one prompt is held."""
    shared = [sum(takewhile(bool, map(eq, held, prompt[:-1]))) for held in held_prompts]
    others = [
        held for held, count in zip(held_prompts, shared, strict=True) if count < len(held) / 2
    ]
    held_prompts[:] = [prompt, *others][: int(flag("--parallel", 1))]
    return max(shared, default=0)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, body, status=200):
        allowed = self.headers.get("Authorization") == f"Bearer {os.environ['LLAMA_API_KEY']}"
        self.send_response(status if allowed or FAULT == "no key" else 401)
        if isinstance(body, bytes):
            self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def do_GET(self):
        slots = int(flag("--parallel", 4))
        size = sys.argv[sys.argv.index("--ctx-size") + 1] if "--ctx-size" in sys.argv else None
        context = int(size or RULES["own_context"]) // int(flag("--parallel", 1))
        settings = {"n_ctx": context // 2 if FAULT == "half context" else context}
        properties = {"default_generation_settings": settings, "total_slots": slots}
        self.send(properties if self.path == "/props" else [{"speculative": False}])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "n_probs" in body and RULES.pop("holds_the_gate", False):
            hold = Path(sys.argv[0]).with_suffix(".hold")
            hold.touch()
            while hold.exists():
                time.sleep(0.01)
        if "REFUSE" in str(body):
            print(f"error: failed to parse {body}", flush=True)
            self.send({"error": {"message": f"Failed to parse input: {body}"}}, 500)
        elif self.path == "/apply-template":
            self.send({"prompt": " ".join(prompt_of(body["messages"]))})
        elif self.path == "/tokenize":
            self.send({"tokens": encode(body["content"].split())})
        elif self.path == "/detokenize":
            self.send({"content": " ".join(word for word in decode(body["tokens"]) if word != END)})
        elif self.path == "/completion":
            self.complete(decode(body["prompt"]), body["n_predict"])
        else:
            self.chat(body)

    def complete(self, words, count):
        split = words.index(ANSWER) + 1 if ANSWER in words else len(words)
        rest = [*answer(words[:split])[len(words) - split :], END]
        sure = 0.6 if FAULT == "unsure" else 0.9
        sure = 0.5 if RULES.get("near_ties") and len(words) == split else sure
        if words[split : split + 1] == ["perhaps"]:  # The other side of a tie is a loop.
            rest = ["perhaps"] * 300
        top = zip(
            encode([rest[0], "maybe" if rest[0] == "perhaps" else "perhaps"]),
            (sure, 0.99 - sure),
            strict=True,
        )
        rest = ["perhaps"] * 300 if RULES.get("flips_ties") and count > 1 else rest
        self.send(
            {
                "tokens": encode(generated(rest)[:count]),
                "stop_type": "eos" if rest[0] == END else "limit",
                "completion_probabilities": [
                    {"top_logprobs": [{"id": token, "logprob": math.log(p)} for token, p in top]}
                ],
                "timings": {"prompt_ms": RULES["token_ms"]},
            }
        )

    def chat(self, body):
        limit = body.get("max_tokens") or 300
        if FAULT == "crash" and limit > 3:
            os._exit(134)
        prompt = prompt_of(body["messages"])
        if "CRASH" in prompt or "HANG" in prompt:
            print(f"error: out of range in {prompt}", flush=True)
            os.abort() if "CRASH" in prompt else time.sleep(3600)
        words = generated(answer(prompt, body.get("cache_prompt", True))[:limit])
        speeds = {
            **RULES,
            **(RULES.get("edits", {}) if "return the whole" in " ".join(prompt) else {}),
        }
        if Path(sys.argv[0]).with_suffix(".slow").exists():
            speeds["token_ms"] *= RULES.get("slows", 1)
        with Path(sys.argv[0]).with_suffix(".requests").open("a") as log:
            log.write(json.dumps([os.getpid(), ARGUMENTS, body]) + "\n")
        cached = take_slot(prompt)
        # Up to 1% of noise, which is the same whenever the test is run.
        noise = 1 + zlib.crc32(f"{prompt}{speeds['token_ms']}".encode()) / 2**32 / 100
        token_ms = noise * (speeds["token_ms"] + speeds["depth_ms"] * len(prompt))
        first = (1 + (len(prompt) - cached) * speeds["prompt_ms"]) / 1000
        first += 3600 * (FAULT == "hang" and limit > 3)
        read = len(prompt) // 8 if FAULT == "cuts prompts" else len(prompt) - cached
        if FAULT == "counts no cache":
            read, cached = len(prompt), 0
        timings = {
            "prompt_n": read,
            "cache_n": cached,
            "predicted_n": max(1, len(words)),
            "predicted_ms": len(words) * token_ms,
        }
        opening, rest = {"content": " ".join(words[:1])}, {"content": " ".join(["", *words[1:]])}
        if "tools" in body and (call := RULES.get("tool_answer")):
            function = {"name": "get_weather", "arguments": "Oslo"}
            opening = (
                {"tool_calls": [{"function": function}]} if call is True else {"content": call}
            )
            rest = {}
        self.send(event({"choices": [{"delta": opening}], "at": first}))
        last = first + max(0, len(words) - 1) * token_ms / 1000
        self.wfile.write(event({"choices": [{"delta": rest}], "timings": timings, "at": last}))


def event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


def main():
    if ARGUMENTS in ("--help", "--version"):
        sys.exit(print(HELP if ARGUMENTS == "--help" else "version: 1"))
    threads = flag("--threads", 2)
    features = "".join(f"{name} = 1 | " for name in RULES["features"].split())
    print(
        f"system_info: n_threads = {threads} (n_threads_batch = "
        f"{flag('--threads-batch', threads)}) / 2 | CPU : {features}"
    )
    if os.devnull in sys.argv or FAULT == "no load":
        sys.exit("error: failed to load model")
    if FAULT == "never ready":
        time.sleep(3600)
    marker = Path(sys.argv[0]).with_suffix(".loaded")
    if FAULT == "loses one port" and not marker.exists():
        marker.touch()
        sys.exit("couldn't bind HTTP server socket")
    if FAULT == "loses one log" and not marker.exists():
        marker.touch()
    elif FAULT != "other log":
        print(f"n_batch = {flag('--batch-size', 2048)}\nn_ubatch = {flag('--ubatch-size', 512)}")
    print(f"flash_attn = {'disabled' if flag('--flash-attn', 'on') == 'off' else 'enabled'}")
    print(f"K ({flag('--cache-type-k', 'f16')}): 1 MiB, V ({flag('--cache-type-v', 'f16')}): 1 MiB")
    print("model loaded", flush=True)
    port = int(sys.argv[sys.argv.index("--port") + 1])
    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


main()
