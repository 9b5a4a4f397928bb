"""An OpenAI-compatible server that can misbehave. It counts on from the prompt's length."""

import contextlib
import json
import select
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.virtual_clock import use_idle_clock

WORDS = "upstream-7 says: canary"
CALL_S, PROMPT_TOKEN_S = 1e-4, 1e-4


def letters(start, count):
    """One token each in any tokenizer that keeps digits apart."""
    return "".join(str(n % 10) for n in range(start, start + count))


class Server(ThreadingHTTPServer):
    """It knows whether any of its threads has work."""

    request_queue_size = 1024  # a connection that finds it full is tried again a second later

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.working_on = set()  # sockets

    def is_working(self):
        if self.socket.fileno() < 0:
            return False
        (unaccepted := select.poll()).register(self.socket, select.POLLIN)
        return bool(unaccepted.poll(0) or self.working_on)

    def get_request(self):
        self.working_on.add(self.socket)
        try:
            connection, address = super().get_request()
            self.working_on.add(connection)
        finally:
            self.working_on.discard(self.socket)
        return connection, address

    def shutdown_request(self, request):
        super().shutdown_request(request)
        self.working_on.discard(request)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        is_listed = self.path == "/v1/models" and server.context and server.lists
        status = server.page_fault or (200 if is_listed else 404)
        self.reply(status, {"data": [{server.lists: server.context}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/detokenize":
            text = server.detokenizes and server.tokenizer.decode(body["tokens"], False)
            self.reply(200 if server.detokenizes else 404, {"content": text})
            return
        # A replica asks an idle server for a token every few seconds, whatever a test is doing.
        is_probe = (len(body["prompt"]), body["max_tokens"], body["ignore_eos"]) == (1, 1, True)
        (server.probes if is_probe else server.bodies).append(body)
        fault = server.faults.pop(0) if server.faults and not is_probe else server.fault
        is_long = server.context and len(body["prompt"]) + body["max_tokens"] > server.context
        if is_long or server.refuses(body):
            fault = 400
        if isinstance(fault, int):
            self.reply(fault, {"error": {"message": f"{WORDS} {server.complaint}"}})
            return
        self.reply(200)
        with contextlib.suppress(ConnectionError):
            self.stream(body, fault)

    def reply(self, status, body=None):
        self.send_response(status)
        self.send_header("x-upstream", WORDS)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(json.dumps(body).encode() if body else b"")

    def stream(self, body, fault):
        server, prompt = self.server, body["prompt"]
        body = {name: value for name, value in body.items() if name not in server.ignores}
        key = tuple(prompt), body["cache_salt"] if server.cache == "salted" else None
        is_wanted = body.get("cache_prompt", True) or server.cache != "shared"  # as llama.cpp's
        is_hit = key in server.cached and server.cache != "off" and is_wanted
        if not server.running.is_set():
            self.rest(server.running.wait)
        server.cached.add(key)
        server.work(CALL_S if is_hit else CALL_S + PROMPT_TOKEN_S * len(prompt))
        if fault == "refuses late":  # as vLLM does
            self.wfile.write(
                b'data: {"error": {"code": 400, "message": "%s"}}\n\n' % WORDS.encode()
            )
            return
        text = letters(len(prompt), body["max_tokens"])
        if server.says:
            self.say(server.says(body))
            return
        if "logit_bias" in body and server.tokenizer:
            self.follow_biases(body)
            return
        if server.notation in body:
            self.say(server.constrained)
            return
        is_cut_to_one = body.get("top_k") == 1 or body.get("min_p") == 1
        if server.samples and body["temperature"] and not is_cut_to_one:
            text = letters(body["seed"] // 7, body["max_tokens"])
        if body.get("repetition_penalty", 1) < 1:
            text = text[0] * len(text)
        if "response_format" in body and server.follows_schemas:
            text = '{"k": 7}' if server.follows_schemas is True else "{" + " " * body["max_tokens"]
        for at in range(0, len(text), server.chunk):
            if at >= 4 and fault:
                if fault == "dies":
                    return
                if fault == "stalls":
                    self.rest(server.stall, 0.4)
                else:
                    self.wfile.write(GARBAGE[fault])
                fault = None
            logprob = -1 - server.noise * len(server.bodies)
            self.event(
                [{"text": text[at : at + server.chunk], "logprobs": {"token_logprobs": [logprob]}}]
            )
        self.event([{"text": "", "finish_reason": "length"}])
        details = {"cached_tokens": len(prompt) * is_hit} if server.reports_hits else None
        usage = {"completion_tokens": 999, "prompt_tokens_details": details}
        if server.tokenizer and isinstance(prompt, str):
            usage["prompt_tokens"] = len(server.tokenizer.encode(prompt).ids)
        self.event([], usage=usage)

    def rest(self, wait, *args):
        """Wait for something that takes time on the client's clock."""
        self.server.working_on.discard(self.request)
        wait(*args)
        self.server.working_on.add(self.request)

    def follow_biases(self, body):
        """Writes the token with the highest bias, over and over, and sends text alone."""
        biases = {int(token): bias for token, bias in body["logit_bias"].items()}
        stops = set(body.get("stop_token_ids", ()))
        if not body.get("ignore_eos"):
            stops.add(self.server.eos)
        for made in range(body["max_tokens"]):
            banned = stops if made < body.get("min_tokens", 0) else ()
            token = max((each for each in biases if each not in banned), key=biases.get)
            if token in stops:
                self.event([{"text": "", "finish_reason": "stop"}])
                return
            self.event([{"text": self.server.tokenizer.decode([token])}])
        self.event([{"text": "", "finish_reason": "length"}])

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
    """`fault` is what it always does, and `faults` what it does next.

    Its `cache` is "salted", "off", "shared", or "always shared" if no call can turn it off.
    With the traits in `tests.sglang.LIKE_SGLANG`, it answers as SGLang does.
    """
    with Server() as server:
        usual = {"cache": "salted", "reports_hits": True, "follows_schemas": True, "noise": 0}
        state = {
            "bodies": [],
            "probes": [],
            "refuses": lambda body: False,
            "complaint": "",
            "page_fault": None,
            "tokenizer": None,
            "detokenizes": False,
            "cached": set(),
            "faults": [],
            "fault": None,
            "chunk": 1,
            "says": None,
            "ignores": (),  # fields that it takes, and does nothing with
            "samples": False,  # its text follows the seed
            "eos": None,  # with a tokenizer, it follows `logit_bias` and the fields that stop
            "notation": None,  # the field in which it takes a grammar or a regex
            "constrained": "k=77",  # what it then says
            "context": None,
            "work": time.sleep,  # how it spends a prompt's time
            "stall": time.sleep,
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


@contextlib.contextmanager
def untimed_upstream_server(**traits):
    """Start one for a backend on the running loop, which sees exact times and never waits."""
    clock = use_idle_clock()
    with upstream_server(work=clock.skip, stall=clock.sleep, **traits) as server:
        clock.wait_for(server.is_working)
        yield server
