"""Bad requests to `/v1/score` and `/v1/check`, which are refused before they reach an engine."""

import asyncio
import json
from unittest import mock

import pytest

from uqkernels.serving.policy import Policy
from uqkernels.vllm import endpoint
from uqkernels.vllm.server.chat_requests import Prompter

QUESTION = {"role": "user", "content": "Why?"}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": [{"author": {"role": "user"}, "content": []}], "answer": "Yes."}, "messages"),
        ({"messages": [QUESTION]}, "answer"),
        ({"messages": [QUESTION], "answer": " "}, "answer"),
        ({"messages": [QUESTION], "answer": 5}, "answer"),
        ({"messages": [QUESTION], "answer": "Yes. " * 9999}, "answer"),
        ({"messages": [QUESTION], "answer": "\ud800"}, None),
        ({"text": "A cat."}, "image"),
        ({"text": " ", "image": "data:,"}, "text"),
        ({"text": "A cat. " * 9999, "image": "data:,"}, "text"),
        ({"text": "A cat.", "image": "data:,", "second_look": True}, "uncertainty.second_look"),
        ({"text": "A cat.", "image": "data:,", "uncertainty": {"abstain": True}}, "uncertainty.abstain"),
        ([], None),
        ("text", None),
        (None, None),
    ],
)
def test_a_bad_body_is_refused(body, param):
    routes, checkpoint = object.__new__(endpoint._Routes), mock.MagicMock(max_length=320)
    routes._chat, routes._policy = mock.Mock(), Policy()
    routes._prompter = Prompter(checkpoint, routes._policy, routes._chat)
    asyncio.run(routes.given(json.dumps(body).encode(), check=isinstance(body, dict) and "text" in body))
    routes._chat.create_error_response.assert_called_once_with(mock.ANY, param=param)
