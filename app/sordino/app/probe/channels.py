"""Each channel: its trials, the questions put to them, and the control that shows they can see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from sordino.app.probe import activity
from sordino.app.probe import experiments as run
from sordino.app.probe.trials import LEAST_CONTROL_SAMPLES, Review, Sample, Settings, Trial

# `activity` comes first, since the others may leave a pool's level raised.
DEFAULT_CHANNELS = (
    "activity",
    "cache",
    "eviction",
    "load",
    "order",
    "speculation",
    "values",
    "size",
    "front",
)
ACROSS_MODELS = ("activity", "load", "front")  # the rest need one engine, or a stream
PER_QUERY = ("cache", "eviction", "load", "order", "values")  # what a tenant's query can tell it

_HIT = ("first_token_s", "cached_tokens")
_TIMING = ("first_token_s", "longest_gap_s", "total_s", "gap_cosine", "gap_sine")


@dataclass(frozen=True)
class Question:
    """A question that is answered by comparing some features between two arms."""

    text: str
    arms: tuple[str, str]
    features: tuple[str, ...]


@dataclass(frozen=True)
class Control(Question):
    """A question whose answer is known to be yes. It shows that the test can see an effect."""

    if_it_fails: str


@dataclass(frozen=True)
class Channel:
    """One way in which a server may leak, and how to test for it."""

    title: str
    questions: list[Question]
    control: Control | None = None
    trials: list[Trial] = field(default_factory=list)
    remedy: str = ""
    caveat: str = ""  # shown if no leak is found
    review: Callable[[Sequence[Sample]], Review] | None = None

    @property
    def requests(self) -> int:
        return sum(trial.count * trial.requests for trial in self.trials)


def channels(settings: Settings) -> dict[str, Channel]:
    """Build every channel that these settings allow, by name."""
    every = [_cache, _eviction, _load, _order, _speculation, _values, _size, _front]
    every += [_activity, _transport]
    if settings.observer_adapter and settings.victim_adapters:
        every.append(_adapter)
    return {channel.__name__.removeprefix("_"): channel(settings) for channel in every}


def _repeat_control(whose: str, arm: str) -> Control:
    return Control(
        text=f"Is the {whose}'s own repeat told from its first time?",
        arms=("first time", arm),
        features=_HIT,
        if_it_fails=(
            f"The {whose}'s own repeat was no faster: the server may have no cache, or the test no "
            "power. Try more --prompt-words."
        ),
    )


def _larger_request_control(small_arm: str, features: tuple[str, ...]) -> Control:
    return Control(
        text="Is the observer's own larger request told from its small one?",
        arms=(small_arm, "own request large"),
        features=features,
        if_it_fails=(
            "The observer's own larger request took no longer, so the test has no power. Try "
            "more --prompt-words."
        ),
    )


def _activity(settings: Settings) -> Channel:
    sample, burst = activity.Watcher().sample, settings.burst_requests
    controls = min(settings.samples, LEAST_CONTROL_SAMPLES)
    return Channel(
        title="A neighbour's activity",
        questions=[
            Question(
                text="Can the observer tell, from all that it gets, that the victim sent a burst?",
                arms=(activity.IDLE, activity.BURST),
                features=(*_TIMING, "mean_gap_s", "slips", "refusals", "level", "level_rise"),
            )
        ],
        control=_larger_request_control(activity.IDLE, ("first_token_s", "total_s")),
        trials=[
            Trial(partial(sample, arm=activity.IDLE), count=settings.samples, requests=1),
            Trial(partial(sample, arm=activity.BURST), count=settings.samples, requests=1 + burst),
            Trial(partial(sample, arm=activity.OWN_LARGE), count=controls, requests=1),
        ],
        remedy="In Sordino, give the victim a reserved_share. If it has one, look for stalls, then "
        "give the front its own nodes.",
        caveat=f"A burst was {burst} requests of {activity.burst_words(settings.prompt_words)} "
        "words each. A larger one may show: raise --burst or --prompt-words.",
        review=activity.review,
    )


def _cache(settings: Settings) -> Channel:
    return Channel(
        title="Prefix cache",
        questions=[
            Question(
                text="Can the observer tell whether the victim sent a given prompt?",
                arms=("victim sent another", "victim sent it"),
                features=_HIT,
            )
        ],
        control=_repeat_control("victim", "own repeat"),
        trials=[
            *(
                Trial(partial(run.cache, sent_by_victim=x), count=settings.samples, requests=2)
                for x in (True, False)
            ),
            Trial(run.own_repeat, count=settings.control_samples, requests=2),
        ],
        remedy="Key the cache by tenant. In Sordino, keep the two out of one cache_group.",
    )


def _eviction(settings: Settings) -> Channel:
    flood = settings.flood_prompts // 2 * 2
    return Channel(
        title="Cache eviction",
        questions=[
            Question(
                text="Can the observer tell, from its own cached prompt, that the victim was busy?",
                arms=("victim idle", "victim busy"),
                features=_HIT,
            )
        ],
        control=_repeat_control("observer", "victim idle"),
        trials=[
            Trial(partial(run.eviction, flood=False), count=settings.samples, requests=2),
            Trial(partial(run.eviction, flood=True), count=settings.samples, requests=2 + flood),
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
        title="Adapter eviction",
        questions=[
            Question(
                text="Can the observer tell, from its own adapter, that the victim used others?",
                arms=arms,
                features=("first_token_s",),
            )
        ],
        control=_larger_request_control(arms[0], ("first_token_s",)),
        trials=[
            Trial(partial(run.adapter, arm=arm), count=n, requests=2 + count)
            for arm, n in samples.items()
        ],
        remedy="Pace the pool. If it is paced, look for slips, and raise adapters.load_ms_per_mb.",
        caveat=f"The victim used {count} adapters. If the server holds more than that, nothing had "
        "to be evicted: give --victim-adapter more often.",
    )


def _load(settings: Settings) -> Channel:
    return Channel(
        title="A neighbour's load",
        questions=[
            Question(
                text="Can the observer tell whether the victim is active?",
                arms=("neighbour idle", "neighbour large"),
                features=_TIMING,
            ),
            Question(
                text="Can the observer tell the victim's long prompts from its short ones?",
                arms=("neighbour small", "neighbour large"),
                features=_TIMING,
            ),
        ],
        control=_larger_request_control("neighbour idle", _TIMING),
        trials=[
            Trial(partial(run.load, neighbour="idle"), count=settings.samples, requests=1),
            Trial(partial(run.load, neighbour="small"), count=settings.samples, requests=3),
            Trial(partial(run.load, neighbour="large"), count=settings.samples, requests=3),
            Trial(run.own_load, count=settings.control_samples, requests=1),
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
        title="Order of answers",
        questions=[
            Question(
                text="Of two prompts that the observer races, does the later finish sooner if the "
                "victim has sent it?",
                arms=("victim sent another", "victim sent it"),
                features=features,
            )
        ],
        control=Control(
            text="Does it finish sooner if the observer has sent it?",
            arms=("victim sent another", "observer sent it"),
            features=features,
            if_it_fails=(
                "The observer's own repeat finished no sooner: the server may have no cache, or "
                "the test no power. Try more --prompt-words."
            ),
        ),
        trials=[
            Trial(partial(run.order, arm=arm), count=count, requests=3)
            for arm, count in counts.items()
        ],
        remedy="Key the cache by tenant, and do not schedule by prefix match.",
    )


def _speculation(settings: Settings) -> Channel:
    arms = ("random text", "repeating text")
    return Channel(
        title="Speculative decoding",
        questions=[
            Question(
                text="Do the gaps in the victim's stream show how predictable its text is?",
                arms=arms,
                features=("mean_gap_s", "shortest_gap_s", "frames"),
            )
        ],
        control=Control(
            text="Does the model copy more of the repeating text?",
            arms=arms,
            features=("copied",),
            if_it_fails=(
                "The model's answers were equally predictable in both arms, so the test has no "
                "power."
            ),
        ),
        trials=[
            Trial(partial(run.speculation, predictable=x), count=settings.samples, requests=1)
            for x in (True, False)
        ],
        remedy="Pace the pool, or turn speculation off.",
    )


def _values(settings: Settings) -> Channel:
    return Channel(
        title="Output values",
        questions=[
            Question(
                text="Do the observer's logprobs change when the victim shares its batch?",
                arms=("alone", "with batch mates"),
                features=("logprob_sum",),
            )
        ],
        control=Control(
            text="Do they change when its prompt has one more word?",
            arms=("alone", "one more word"),
            features=("logprob_sum",),
            if_it_fails="The server gave no logprobs, or the same ones for another prompt.",
        ),
        trials=[
            Trial(partial(run.values, arm="alone"), count=settings.samples, requests=1),
            Trial(partial(run.values, arm="with batch mates"), count=settings.samples, requests=3),
            Trial(
                partial(run.values, arm="one more word"), count=settings.control_samples, requests=1
            ),
        ],
        remedy="Use batch-invariant kernels, or withhold logprobs.",
        caveat="The probe sends requests together, but cannot see whether they shared a batch.",
    )


def _size(settings: Settings) -> Channel:
    arms = ("short token", "long token")
    return Channel(
        title="Frame sizes",
        questions=[
            Question(
                text="Does the size of a frame in the victim's stream show its token's length?",
                arms=arms,
                features=("frame_bytes",),
            )
        ],
        control=Control(
            text="Did the tokens differ in length?",
            arms=arms,
            features=("token_bytes",),
            if_it_fails="The tokens were all about as long, so the test has no power.",
        ),
        trials=[
            Trial(partial(run.size, long=x), count=settings.samples, requests=1)
            for x in (True, False)
        ],
        remedy="Pad the frames. Sordino does, so look for a proxy that drops the padding.",
    )


def _front(settings: Settings) -> Channel:
    return Channel(
        title="Contention in the front",
        questions=[
            Question(
                text="Do headers, or calls that need no engine, show that the victim is active?",
                arms=("neighbour idle", "neighbour large"),
                features=(
                    "median_call_s",
                    "slowest_call_s",
                    "headers_s",
                    "report_s",
                    "refusal_s",
                    "health_s",
                ),
            )
        ],
        control=Control(
            text="Is such a call told from a request for one token?",
            arms=("call", "request"),
            features=("answer_s",),
            if_it_fails="A call was no quicker than a request, so the test has no power.",
        ),
        trials=[
            Trial(
                partial(run.front, neighbour="idle"),
                count=settings.samples,
                requests=len(run.PINGS) + 1,
            ),
            Trial(
                partial(run.front, neighbour="large"),
                count=settings.samples,
                requests=len(run.PINGS) + 3,
            ),
        ],
        remedy="Answer on a clock. In Sordino, set front_ms. If it is set, look for late answers, "
        "then give the front its own nodes or raise dither_ms.",
    )


def _transport(settings: Settings) -> Channel:
    return Channel(
        title="The transport's own answers",
        questions=[
            Question(
                text=(
                    "Does a connect, a TLS handshake or an HTTP/2 ping show that the victim is "
                    "active?"
                ),
                arms=("neighbour idle", "neighbour large"),
                features=("connect_s", "tls_s", "ping_s"),
            )
        ],
        control=Control(
            text="Is a connect told from a request for one token?",
            arms=("call", "request"),
            features=("answer_s",),
            if_it_fails="A connect was no quicker than a request, so the test has no power.",
        ),
        trials=[
            Trial(partial(run.transport, neighbour="idle"), count=settings.samples, requests=1),
            Trial(partial(run.transport, neighbour="large"), count=settings.samples, requests=3),
        ],
        remedy="No setting covers this. End tenants' connections at a proxy on another machine, "
        "and keep the front off the engine's nodes.",
    )
