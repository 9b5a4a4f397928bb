"""An OpenAI-compatible server that can misbehave. It counts on from the prompt's length."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORDS = "upstream-7 says: canary"


def letters(start, count):
    """One token each in any tokenizer that keeps digits apart."""
    return "".join(str(n % 10) for n in range(start, start + count))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_listed = self.path == "/v1/models" and self.server.context and self.server.lists
        self.send_response(200 if is_listed else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{self.server.lists: self.server.context}]}).encode())

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.bodies.append(body)
        fault = server.faults.pop(0) if server.faults else server.fault
        if server.context and len(body["prompt"]) + body["max_tokens"] > server.context:
            fault = 400
        self.send_response(fault if isinstance(fault, int) else 200)
        self.send_header("x-upstream", WORDS)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(WORDS.encode()) if isinstance(fault, int) else self.stream(body, fault)

    def stream(self, body, fault):
        server, prompt = self.server, body["prompt"]
        key = tuple(prompt), body["cache_salt"] if server.cache == "salted" else None
        is_wanted = body.get("cache_prompt", True) or server.cache == "salted"  # vLLM ignores it
        is_hit = key in server.cached and server.cache != "off" and is_wanted
        server.running.wait()
        server.cached.add(key)
        text = letters(len(prompt), body["max_tokens"])
        if server.says:
            self.say(server.says(body))
            return
        if "response_format" in body and server.follows_schemas:
            text = '{"k": 7}' if server.follows_schemas is True else "{" + " " * body["max_tokens"]
        for at in range(0, len(text), server.chunk):
            if at >= 4 and fault:
                if fault == "dies":
                    return
                time.sleep(0.4) if fault == "stalls" else self.wfile.write(GARBAGE[fault])
                fault = None
            logprob = -1 - server.noise * len(server.bodies)
            self.event(
                [{"text": text[at : at + server.chunk], "logprobs": {"token_logprobs": [logprob]}}]
            )
        self.event([{"text": "", "finish_reason": "length"}])
        details = {"cached_tokens": len(prompt) * is_hit} if server.reports_hits else None
        self.event([], usage={"completion_tokens": 999, "prompt_tokens_details": details})

    def say(self, text):
        for character in text:
            self.event([{"text": character}])
        self.event([{"text": "", "finish_reason": "stop"}])

    def event(self, choices, **fields):
        self.wfile.write(
            f"data: {json.dumps({'id': WORDS, 'choices': choices, **fields})}\n\n".encode()
        )

    def log_message(self, *_):
        pass


GARBAGE = {
    "broken JSON": f"data: {{{WORDS}\n\n".encode(),
    "another shape": f'data: {{"choices": [{{"text": ["{WORDS}"]}}]}}\n\n'.encode(),
    "an error": f'data: {{"error": "{WORDS}"}}\n\n'.encode(),
    "an abort": b'data: {"choices": [{"text": "", "finish_reason": "abort"}]}\n\n',
    "an endless line": b"data: " + b"x" * 10**6,
    "too much text": b'data: {"choices": [{"text": "%s"}]}\n\n' % (b"x" * 9999),
}


@contextlib.contextmanager
def upstream_server(**traits):
    """`fault` is what it always does, and `faults` what it does next."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        usual = {"cache": "salted", "reports_hits": True, "follows_schemas": True, "noise": 0}
        state = {
            "bodies": [],
            "cached": set(),
            "faults": [],
            "fault": None,
            "chunk": 1,
            "says": None,
            "context": None,
            "lists": "max_model_len",  # its name for the context, if it states it
        }
        state["running"] = running = threading.Event()  # clear it, and the server hangs
        running.set()
        vars(server).update(usual | state | traits, url=f"http://127.0.0.1:{server.server_port}/v1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            running.set()
            server.shutdown()
