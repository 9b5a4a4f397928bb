"""Each channel: its trials, the questions put to them, and the control that shows they can see."""

from dataclasses import dataclass, field
from functools import partial

from sordino.app.probe import experiments as run
from sordino.app.probe.trials import Settings, Trial

DEFAULT_CHANNELS = ("cache", "eviction", "load", "order", "speculation", "values", "size", "front")
ACROSS_MODELS = ("load", "front")  # the rest need one engine, or a stream
PER_QUERY = ("cache", "eviction", "load", "order", "values")  # what a tenant's query can tell it

_HIT = ("first_token_s", "cached_tokens")
_TIMING = ("first_token_s", "longest_gap_s", "total_s", "gap_cosine", "gap_sine")


@dataclass(frozen=True)
class Question:
    text: str
    arms: tuple[str, str]
    features: tuple[str, ...]


@dataclass(frozen=True)
class Control(Question):
    if_it_fails: str


@dataclass(frozen=True)
class Channel:
    title: str
    questions: list[Question]
    control: Control | None = None
    trials: list[Trial] = field(default_factory=list)
    remedy: str = ""
    caveat: str = ""  # on finding nothing

    @property
    def requests(self) -> int:
        return sum(trial.count * trial.requests for trial in self.trials)


def channels(settings: Settings) -> dict[str, Channel]:
    every = [_cache, _eviction, _load, _order, _speculation, _values, _size, _front, _transport]
    every += [_adapter] * bool(settings.observer_adapter and settings.victim_adapters)
    return {channel.__name__.removeprefix("_"): channel(settings) for channel in every}


def _repeat_control(whose: str, arm: str) -> Control:
    return Control(
        f"Is the {whose}'s own repeat told from its first time?",
        ("first time", arm),
        _HIT,
        f"The {whose}'s own repeat was no faster: the server may have no cache, or the test no "
        "power. Try more --prompt-words.",
    )


def _cache(settings: Settings) -> Channel:
    return Channel(
        "Prefix cache",
        [
            Question(
                "Can the observer tell whether the victim sent a given prompt?",
                ("victim sent another", "victim sent it"),
                _HIT,
            )
        ],
        _repeat_control("victim", "own repeat"),
        [
            *(
                Trial(partial(run.cache, sent_by_victim=x), settings.samples, 2)
                for x in (True, False)
            ),
            Trial(run.own_repeat, settings.control_samples, 2),
        ],
        remedy="Key the cache by tenant. In Sordino, keep the two out of one cache_group.",
    )


def _eviction(settings: Settings) -> Channel:
    flood = settings.flood_prompts // 2 * 2
    return Channel(
        "Cache eviction",
        [
            Question(
                "Can the observer tell, from its own cached prompt, that the victim was busy?",
                ("victim idle", "victim busy"),
                _HIT,
            )
        ],
        _repeat_control("observer", "victim idle"),
        [
            Trial(partial(run.eviction, flood=False), settings.samples, 2),
            Trial(partial(run.eviction, flood=True), settings.samples, 2 + flood),
        ],
        remedy="Pace the pool, or raise the observer's guaranteed_cache_tokens.",
        caveat=f"The victim sent {flood * settings.prompt_words} words each time. If the cache "
        "holds more, nothing had to be evicted: raise --flood-prompts.",
    )


def _adapter(settings: Settings) -> Channel:
    arms, count = ("victim used none", "victim used its adapters"), len(settings.victim_adapters)
    samples = dict.fromkeys(arms, settings.samples) | {
        "own request large": settings.control_samples
    }
    return Channel(
        "Adapter eviction",
        [
            Question(
                "Can the observer tell, from its own adapter, that the victim used others?",
                arms,
                ("first_token_s",),
            )
        ],
        Control(
            "Is the observer's own larger request told from its small one?",
            (arms[0], "own request large"),
            ("first_token_s",),
            "The observer's own larger request took no longer, so the test has no power. Try "
            "more --prompt-words.",
        ),
        [Trial(partial(run.adapter, arm=arm), n, 2 + count) for arm, n in samples.items()],
        remedy="Pace the pool. If it is paced, look for slips, and raise adapters.load_ms_per_mb.",
        caveat=f"The victim used {count} adapters. If the server holds more than that, nothing had "
        "to be evicted: give --victim-adapter more often.",
    )


def _load(settings: Settings) -> Channel:
    return Channel(
        "A neighbour's load",
        [
            Question(
                "Can the observer tell whether the victim is active?",
                ("neighbour idle", "neighbour large"),
                _TIMING,
            ),
            Question(
                "Can the observer tell the victim's long prompts from its short ones?",
                ("neighbour small", "neighbour large"),
                _TIMING,
            ),
        ],
        Control(
            "Is the observer's own larger request told from its small one?",
            ("neighbour idle", "own request large"),
            _TIMING,
            "The observer's own larger request took no longer, so the test has no power. Try "
            "more --prompt-words.",
        ),
        [
            Trial(partial(run.load, neighbour="idle"), settings.samples, 1),
            Trial(partial(run.load, neighbour="small"), settings.samples, 3),
            Trial(partial(run.load, neighbour="large"), settings.samples, 3),
            Trial(run.own_load, settings.control_samples, 1),
        ],
        remedy="Pace the pool. If it is paced, look for slips, then give the front its own nodes "
        "or raise dither_ms.",
    )


def _order(settings: Settings) -> Channel:
    features = ("overtook", "lag_s")
    counts = {
        "victim sent another": settings.samples,
        "victim sent it": settings.samples,
        "observer sent it": settings.control_samples,
    }
    return Channel(
        "Order of answers",
        [
            Question(
                "Of two prompts that the observer races, does the later finish sooner if the "
                "victim has sent it?",
                ("victim sent another", "victim sent it"),
                features,
            )
        ],
        Control(
            "Does it finish sooner if the observer has sent it?",
            ("victim sent another", "observer sent it"),
            features,
            "The observer's own repeat finished no sooner: the server may have no cache, or the "
            "test no power. Try more --prompt-words.",
        ),
        [Trial(partial(run.order, arm=arm), count, 3) for arm, count in counts.items()],
        remedy="Key the cache by tenant, and do not schedule by prefix match.",
    )


def _speculation(settings: Settings) -> Channel:
    arms = ("random text", "repeating text")
    return Channel(
        "Speculative decoding",
        [
            Question(
                "Do the gaps in the victim's stream show how predictable its text is?",
                arms,
                ("mean_gap_s", "shortest_gap_s", "frames"),
            )
        ],
        Control(
            "Does the model copy more of the repeating text?",
            arms,
            ("copied",),
            "The model's answers were equally predictable in both arms, so the test has no power.",
        ),
        [
            Trial(partial(run.speculation, predictable=x), settings.samples, 1)
            for x in (True, False)
        ],
        remedy="Pace the pool, or turn speculation off.",
    )


def _values(settings: Settings) -> Channel:
    return Channel(
        "Output values",
        [
            Question(
                "Do the observer's logprobs change when the victim shares its batch?",
                ("alone", "with batch mates"),
                ("logprob_sum",),
            )
        ],
        Control(
            "Do they change when its prompt has one more word?",
            ("alone", "one more word"),
            ("logprob_sum",),
            "The server gave no logprobs, or the same ones for another prompt.",
        ),
        [
            Trial(partial(run.values, arm="alone"), settings.samples, 1),
            Trial(partial(run.values, arm="with batch mates"), settings.samples, 3),
            Trial(partial(run.values, arm="one more word"), settings.control_samples, 1),
        ],
        remedy="Use batch-invariant kernels, or withhold logprobs.",
        caveat="The probe sends requests together, but cannot see whether they shared a batch.",
    )


def _size(settings: Settings) -> Channel:
    arms = ("short token", "long token")
    return Channel(
        "Frame sizes",
        [
            Question(
                "Does the size of a frame in the victim's stream show its token's length?",
                arms,
                ("frame_bytes",),
            )
        ],
        Control(
            "Did the tokens differ in length?",
            arms,
            ("token_bytes",),
            "The tokens were all about as long, so the test has no power.",
        ),
        [Trial(partial(run.size, long=x), settings.samples, 1) for x in (True, False)],
        remedy="Pad the frames. Sordino does, so look for a proxy that drops the padding.",
    )


def _front(settings: Settings) -> Channel:
    return Channel(
        "Contention in the front",
        [
            Question(
                "Do headers, or calls that need no engine, show that the victim is active?",
                ("neighbour idle", "neighbour large"),
                (
                    "median_call_s",
                    "slowest_call_s",
                    "headers_s",
                    "report_s",
                    "refusal_s",
                    "health_s",
                ),
            )
        ],
        Control(
            "Is such a call told from a request for one token?",
            ("call", "request"),
            ("answer_s",),
            "A call was no quicker than a request, so the test has no power.",
        ),
        [
            Trial(partial(run.front, neighbour="idle"), settings.samples, len(run.PINGS) + 1),
            Trial(partial(run.front, neighbour="large"), settings.samples, len(run.PINGS) + 3),
        ],
        remedy="Answer on a clock. In Sordino, set front_ms. If it is set, look for late answers, "
        "then give the front its own nodes or raise dither_ms.",
    )


def _transport(settings: Settings) -> Channel:
    return Channel(
        "The transport's own answers",
        [
            Question(
                "Does a connect, a TLS handshake or an HTTP/2 ping show that the victim is active?",
                ("neighbour idle", "neighbour large"),
                ("connect_s", "tls_s", "ping_s"),
            )
        ],
        Control(
            "Is a connect told from a request for one token?",
            ("call", "request"),
            ("answer_s",),
            "A connect was no quicker than a request, so the test has no power.",
        ),
        [
            Trial(partial(run.transport, neighbour="idle"), settings.samples, 1),
            Trial(partial(run.transport, neighbour="large"), settings.samples, 3),
        ],
        remedy="No setting covers this. End tenants' connections at a proxy on another machine, "
        "and keep the front off the engine's nodes.",
    )
