"""LangChain's `ChatOpenAI`, with the score of `uqkernels serve` kept in each message's `response_metadata`.

    pip install langchain-openai
    uqkernels serve --port 8000 &
    python examples/langchain_chat.py examples/photos/chelsea.png "What animal is this?"

`ChatOpenAI` drops the fields that OpenAI's own API lacks. The two methods below are where it reads a whole reply and
a chunk of a stream, so they also cover `with_structured_output`, `bind_tools` and the async calls.
"""

import argparse
import base64
from pathlib import Path
from typing import Any

import openai
from langchain_core.messages import HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_openai import ChatOpenAI


def _keep_score(generation: ChatGeneration, message: dict[str, Any]) -> None:
    if score := message.get("uncertainty"):
        generation.generation_info = {**(generation.generation_info or {}), "uncertainty": score}


class ScoredChatOpenAI(ChatOpenAI):
    """Options for the score go in `extra_body`, as in `extra_body={"uncertainty": {"claims": True}}`."""

    def _create_chat_result(self, response: Any, *args: Any, **kwargs: Any) -> ChatResult:
        result = super()._create_chat_result(response, *args, **kwargs)
        reply = response if isinstance(response, dict) else response.model_dump(warnings=False)
        for generation, choice in zip(result.generations, reply["choices"], strict=True):
            _keep_score(generation, choice["message"])
        return result

    def _convert_chunk_to_generation_chunk(self, chunk: Any, *args: Any, **kwargs: Any) -> ChatGenerationChunk | None:
        generation = super()._convert_chunk_to_generation_chunk(chunk, *args, **kwargs)
        choices = chunk.get("chunk", chunk).get("choices")  # a structured stream wraps each chunk in an event
        if generation is not None and choices:
            _keep_score(generation, choices[0]["delta"])
        return generation


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Ask about a photo through LangChain, and print the score.")
    parser.add_argument("photo", type=Path)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    args = parser.parse_args(arguments)

    server = {"base_url": args.url, "api_key": "none"}
    chat = ScoredChatOpenAI(model=openai.OpenAI(**server).models.list().data[0].id, max_tokens=64, **server)
    photo = {"type": "image", "base64": base64.b64encode(args.photo.read_bytes()).decode(), "mime_type": "image/png"}
    reply = chat.invoke([HumanMessage([photo, {"type": "text", "text": args.question}])])
    print(reply.content)
    print(reply.response_metadata["uncertainty"])


if __name__ == "__main__":
    main()
