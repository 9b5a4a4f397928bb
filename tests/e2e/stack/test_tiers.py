import openai
import pytest

from sordino.client import SordinoError
from tests.e2e.stack.routes import grpc_client, openai_client
from tests.replicas.models import SMOLLM
from tests.server import PATIENCE_S

CHAT = {"model": SMOLLM, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


@pytest.mark.parametrize(("asked", "served"), [("auto", "default"), ("flex", "flex")])
def test_every_reply_names_its_tier(service, asked, served):
    with openai_client(service, "open-a") as client:
        whole = client.chat.completions.create(**CHAT, service_tier=asked)
        chunks = list(client.chat.completions.create(**CHAT, service_tier=asked, stream=True))
    with grpc_client(service, "open-a") as client:
        response = client.complete("Hi", max_tokens=2, service_tier=asked)
    named = [whole, whole.usage, *chunks, response, response.usage]
    assert {each.service_tier for each in named} == {served}


def test_a_tier_that_is_unknown_or_not_granted_is_refused_by_name(service):
    with openai_client(service, "open-a") as client:
        with pytest.raises(openai.PermissionDeniedError, match="not priority"):
            client.chat.completions.create(**CHAT, service_tier="priority")
        with pytest.raises(openai.BadRequestError, match=r"service_tier: .*'flex'"):
            client.chat.completions.create(**CHAT, service_tier="scale")
    with grpc_client(service, "open-a") as client, pytest.raises(SordinoError) as refusal:
        client.complete("Hi", service_tier="priority")
    assert (refusal.value.code.name, refusal.value.field) == ("PERMISSION_DENIED", "service_tier")


def test_flex_requests_take_turns_in_one_slot_beside_a_default_one(flex_flex_and_default):
    answers = [each.result(PATIENCE_S) for each in flex_flex_and_default]
    assert len({each.text for each in answers}) == 1
    assert all(each.usage.leakage.bits_charged > 0 for each in answers)
