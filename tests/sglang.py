"""SGLang 1.0.1's side of the protocol, as its source has it. No real one has been run.

Its model writes a lone byte of a character, the letter a, and then the digits, over and over. So
its text cannot be cut into the same tokens again.
"""

import contextlib
import json
from http import HTTPStatus

from tests.replicas.models import EOS, byte_level_tokenizer
from tests.upstream import CALL_S, PROMPT_TOKEN_S, WORDS, Handler, letters

TOKENIZER = byte_level_tokenizer()
CYCLE = [TOKENIZER.encode("é").ids[0], *TOKENIZER.encode("a" + letters(0, 10)).ids]
DIGITS = CYCLE[2:]


def made_after(prompt_tokens, count):
    return [CYCLE[at % len(CYCLE)] for at in range(prompt_tokens, prompt_tokens + count)]


def error(message, kind="BadRequestError", code=400):
    return {"object": "error", "message": message, "type": kind, "param": None, "code": code}


class SglangHandler(Handler):
    """Each of `faults` is a status and a message, with which its scheduler aborts a call."""

    @property
    def most_tokens(self):
        return min(self.server.context, self.server.cache_tokens)

    @property
    def longest_prompt(self):
        return self.most_tokens - 6 - self.server.draft_tokens

    def do_GET(self):
        server = self.server
        if self.path == "/v1/models":
            card = {"id": "m", "owned_by": "sglang", "max_model_len": server.context}
            self.reply(200, {"object": "list", "data": [card]})
        elif self.path == "/server_info":
            sizes = {
                "max_total_num_tokens": server.cache_tokens,
                "max_req_len": self.most_tokens,
                "max_req_input_len": self.longest_prompt,
            }
            self.reply(server.page_fault or 200, {} if server.page_fault else sizes)
        else:
            self.reply(404, {"detail": "Not Found"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/detokenize":
            self.reply(200, {"text": TOKENIZER.decode(body["tokens"])})
            return
        server, is_probe = self.server, (len(body["prompt"]), body["max_tokens"]) == (1, 1)
        (server.probes if is_probe else server.bodies).append(body)
        if complaint := self.complaint(body):  # it checks these before it sends its headers
            self.reply(400, error(complaint))
            return
        self.reply(200)
        with contextlib.suppress(ConnectionError):
            if server.faults and not is_probe:
                self.abort(*server.faults.pop(0))
            else:
                self.answer(body)
            self.wfile.write(b"data: [DONE]\n\n")

    def complaint(self, body):
        prompt_tokens, limit = len(body["prompt"]), "This model's maximum context length is"
        if not isinstance(body.get("json_schema", ""), str):
            return f"1 validation error: json_schema should be a valid string, not {WORDS}"
        if prompt_tokens > self.longest_prompt:
            return f"Input length ({prompt_tokens} tokens) is too great. {limit} less."
        if prompt_tokens + self.server.draft_tokens + body["max_tokens"] > self.most_tokens:
            return f"Requested token count is too great. {limit} {self.most_tokens} tokens."
        if not 0 < body["repetition_penalty"] <= 2:
            return "repetition_penalty must be in (0, 2]"
        if body["top_k"] == 0 or body["top_p"] == 0:
            return "top_k and top_p cannot be 0"
        return ""

    def abort(self, status, message):
        aborted = {"error": error(f"{message} {WORDS}", HTTPStatus(status).name, status)}
        self.wfile.write(f"data: {json.dumps(aborted)}\n\n".encode())

    def answer(self, body):
        prompt, made = body["prompt"], self.tokens(body)
        cached = self.look_up(body)
        self.server.work(CALL_S + PROMPT_TOKEN_S * (len(prompt) - cached))
        ended = "stop" if made[-1] in self.stops(body) else "length"
        for count, token in enumerate(made, 1):
            is_last = count == len(made)
            choice = {
                "text": "" if is_last and ended == "stop" else TOKENIZER.decode([token]),
                "logprobs": self.logprobs(token, body.get("logprobs")),
                "finish_reason": ended if is_last else None,
            }
            if body.get("return_token_ids") and "return_token_ids" not in self.server.ignores:
                choice |= {"token_ids": [token], "prompt_token_ids": prompt if count == 1 else None}
            self.event([choice], usage=None)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(made)}
        if self.server.reports_hits:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        self.event([], usage=usage)

    def look_up(self, body):
        """Count a prompt's cached tokens, and keep it. Its last token is always computed."""
        key, hits = body["cache_salt"], 0
        for token in body["prompt"]:
            key = hash((key, token))
            hits += key in self.server.cached
            self.server.cached.add(key)
        return min(hits, len(body["prompt"]) - 1)

    def stops(self, body):
        """With `ignore_eos`, it passes the request's own stop tokens too."""
        return set() if body["ignore_eos"] else {EOS, *body["stop_token_ids"]}

    def tokens(self, body):
        if body.keys() & {"response_format", "ebnf", "regex"}:
            text = '{"k": 7}' if "response_format" in body else self.server.constrained
            return [*TOKENIZER.encode(text).ids, EOS][: body["max_tokens"]]
        start = len(body["prompt"])
        if body["temperature"] and body["top_k"] != 1 and body["min_p"] != 1:
            start += body["seed"]
        biases = {int(token): bias for token, bias in body.get("logit_bias", {}).items()}
        made, stops = [], self.stops(body)
        for usual in made_after(start, body["max_tokens"]):
            repeated = body["prompt"][-1] if body["repetition_penalty"] < 1 else usual
            scores = {repeated: 1} | biases
            banned = stops if len(made) < body.get("min_tokens", 0) else ()
            made.append(max(scores.keys() - banned, key=scores.get, default=usual))
            if made[-1] in stops:
                break
        return made

    def logprobs(self, token, count):
        """Name tokens by their text. The likeliest are all digits, which could pass for ids."""
        if count is None:
            return None
        top = {TOKENIZER.decode([each]): -1.0 - n for n, each in enumerate(DIGITS[:count])}
        own = TOKENIZER.decode([token])
        return {
            "tokens": [own],
            "token_logprobs": [-0.5],
            "top_logprobs": [top],
            "text_offset": [-1],
        }


LIKE_SGLANG = {
    "RequestHandlerClass": SglangHandler,
    "context": 256,
    "cache_tokens": 5000,
    "draft_tokens": 0,  # that EAGLE reserves in each request
}
