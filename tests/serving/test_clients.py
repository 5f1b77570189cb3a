"""The clients that people use, as they come: each must get the score that `uq.generate` gives."""

import asyncio
import json
import socket

import openai
import pytest
from langchain_openai import ChatOpenAI

import uqkernels as uq
from tests.serving.servers import photo, png, question
from tests.serving.test_responses import asking
from tests.serving.test_structured import PATHS, Home
from uqkernels.hf.models.chat import Turn

pytestmark = pytest.mark.slow
TOKENS = 16  # LiteLLM asks for no fewer


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """LiteLLM would download its price list, and openai-agents would upload its traces."""
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    resolve = socket.getaddrinfo

    def loopback(host, *others, **options):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"a client tried to reach {host}"
        return resolve(host, *others, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback)


@pytest.fixture(scope="module")
def vauq(loaded):
    (answer,) = uq.generate(loaded.model, loaded.encode([[Turn("user", [photo(), "What?"])]]), max_new_tokens=TOKENS)
    return pytest.approx(answer.vauq, abs=1e-4)


@pytest.fixture
def address(served):
    return {"base_url": f"{served.url}/v1", "api_key": "none"}


def test_langchain(address, vauq):
    chat = ChatOpenAI(model="tiny", max_tokens=TOKENS, **address)
    first, *others = chat.stream(question(photo()))
    for reply in (chat.invoke(question(photo())), first + others):
        assert reply.response_metadata["logprobs"]["uncertainty"]["vauq"] == vauq
    chat = ChatOpenAI(model="tiny", use_responses_api=True, max_tokens=TOKENS, **address)
    first, *others = chat.stream(question(photo()))
    for reply in (chat.invoke(question(photo())), first + others):
        assert json.loads(reply.response_metadata["metadata"]["uncertainty"])["vauq"] == vauq


def test_litellm(address, vauq):
    import litellm

    options = {"model": "openai/tiny", "api_base": address["base_url"], "api_key": "none"}
    chat = {"messages": question(photo()), "max_tokens": TOKENS, **options}
    assert litellm.completion(**chat).choices[0].message.provider_specific_fields["uncertainty"]["vauq"] == vauq
    options |= {"input": asking(), "max_output_tokens": TOKENS}
    assert litellm.responses(**options).uncertainty["vauq"] == vauq
    *_, last = litellm.responses(stream=True, **options)
    assert last.response.uncertainty["vauq"] == vauq


def test_openai_agents(address):
    import agents

    async def run():
        async with openai.AsyncOpenAI(**address) as client:
            agent = agents.Agent("reader", model=agents.OpenAIResponsesModel("tiny", client), output_type=Home)
            config = agents.RunConfig(tracing_disabled=True)
            streamed = agents.Runner.run_streamed(agent, asking(), run_config=config)
            async for _ in streamed.stream_events():
                pass
            return await agents.Runner.run(agent, asking(), run_config=config), streamed

    for result in asyncio.run(run()):
        fields = result.new_items[-1].raw_item.uncertainty["fields"]
        assert fields.keys() == PATHS and fields["pet.kind"]["text"] == result.final_output.pet.kind


def test_pydantic_ai(address, vauq):
    from pydantic_ai import Agent, BinaryContent
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    prompt = [BinaryContent(png(photo()), media_type="image/png"), "What?"]
    settings = {"max_tokens": TOKENS, "openai_include_unmapped_response_data": True}
    agent = Agent(OpenAIChatModel("tiny", provider=OpenAIProvider(**address)), model_settings=settings)
    result = asyncio.run(agent.run(prompt))
    assert result.response.provider_details["unmapped"]["message"]["uncertainty"]["vauq"] == vauq
    model = OpenAIResponsesModel("tiny", provider=OpenAIProvider(**address))

    async def responses():
        agent = Agent(model, model_settings={"max_tokens": TOKENS})
        async with agent.run_stream(prompt) as streamed:
            await streamed.get_output()
        return streamed, await agent.run(prompt), await Agent(model, output_type=Home).run(prompt)

    *plain, typed = (x.response.provider_details["prompt_cache_diagnostics"] for x in asyncio.run(responses()))
    assert [own["uncertainty"]["vauq"] for own in plain] == [vauq] * 2
    assert typed["uncertainty"]["fields"].keys() == PATHS
