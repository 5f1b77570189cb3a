"""Builds a Responses reply, and the events that stream it, from a chat reply or its chunks."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator

from uqkernels.serving.responses.request import Json, ResponsesRequest

_ECHOED = ("instructions", "max_output_tokens", "temperature", "top_p", "text", "reasoning", "user")
# For each kind of content part: the item that holds it, its text's key, and the chat keys that give that text.
_PARTS = {
    "reasoning_text": ("reasoning", "text", ("reasoning", "reasoning_content")),
    "output_text": ("message", "text", ("content",)),
    "refusal": ("message", "refusal", ("refusal",)),
}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _logprob(entry: Json) -> Json:
    own = {"token": entry["token"], "logprob": entry["logprob"], "bytes": entry.get("bytes") or []}
    return {**own, "top_logprobs": list(map(_logprob, entry["top_logprobs"]))} if "top_logprobs" in entry else own


class Reply:
    """Give `add` each chunk, and then call `end`. Both update `response` as their events are taken.

    An event refers to parts of `response` that will change, so write it out before you take the next.
    """

    def __init__(self, request: ResponsesRequest) -> None:
        asked = request.body
        self.response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": request.model,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "metadata": request.metadata,
            "tools": asked.get("tools") or [],
            "tool_choice": asked.get("tool_choice") or "auto",
            "parallel_tool_calls": asked.get("parallel_tool_calls") is not False,
            **{name: asked.get(name) for name in _ECHOED},
        }
        self._numbers, self._started = itertools.count(), False
        self._finish_reason: str | None = None
        self._open: str | int | None = None  # the kind of part, or the number of the call, that the last item holds

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str, **fields: object) -> Json:
        items = self.response["output"]
        place = {} if items[-1]["type"] == "function_call" else {"content_index": 0}
        return self._event(kind, item_id=items[-1]["id"], output_index=len(items) - 1, **place, **fields)

    def add(self, chunk: Json) -> Iterator[Json]:
        self.response.update({name: chunk[name] for name in ("model", "warnings") if chunk.get(name)})
        if not self._started:
            self._started = True
            yield self._event("created", response=self.response)
            yield self._event("in_progress", response=self.response)
        if usage := chunk.get("usage"):
            self.response["usage"] = _usage(usage)
        for choice in chunk.get("choices") or ():
            message = choice.get("delta") or choice.get("message") or {}
            logprobs = list(map(_logprob, (choice.get("logprobs") or {}).get("content") or ()))
            for kind, (_, _, keys) in _PARTS.items():
                text = next(filter(None, map(message.get, keys)), "")
                # A token that holds only part of a character has a log-probability and no text.
                if text or (kind == "output_text" and logprobs and not message.keys() - {"role", "content"}):
                    yield from self._add_text(kind, text, logprobs)
            for number, call in enumerate(message.get("tool_calls") or ()):
                yield from self._add_call(call.get("index", number), call)
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            if message.get("uncertainty"):
                self.response["uncertainty"] = message["uncertainty"]

    def _begin(self, holds: str | int, item: Json) -> Iterator[Json]:
        yield from self._close("completed")
        self._open, items = holds, self.response["output"]
        items.append({**item, "status": "in_progress"})
        yield self._event("output_item.added", output_index=len(items) - 1, item=items[-1])

    def _add_text(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[Json]:
        (holder, key, _), is_output = _PARTS[kind], kind == "output_text"
        if self._open != kind:
            own = {"id": _new_id("rs"), "summary": []} if holder == "reasoning" else {"id": _new_id("msg")}
            role = {"role": "assistant"} if holder == "message" else {}
            yield from self._begin(kind, {"type": holder, **own, **role, "content": []})
            new = {"type": kind, key: "", **({"annotations": [], "logprobs": []} if is_output else {})}
            self.response["output"][-1]["content"].append(new)
            yield self._item_event("content_part.added", part=new)
        (part,) = self.response["output"][-1]["content"]
        part[key] += text
        if is_output:
            part["logprobs"] += logprobs
        yield self._item_event(f"{kind}.delta", delta=text, **({"logprobs": logprobs} if is_output else {}))

    def _add_call(self, number: int, call: Json) -> Iterator[Json]:
        function = call.get("function") or {}
        if self._open != number:
            names = {"id": _new_id("fc"), "call_id": call.get("id") or _new_id("call"), "name": function.get("name")}
            yield from self._begin(number, {"type": "function_call", **names, "arguments": ""})
        if arguments := function.get("arguments"):
            self.response["output"][-1]["arguments"] += arguments
            yield self._item_event("function_call_arguments.delta", delta=arguments)

    def _close(self, status: str) -> Iterator[Json]:
        if self._open is None:
            return
        items = self.response["output"]
        item = items[-1]
        if isinstance(self._open, int):
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            (part,) = item["content"]
            whole = {name: x for name, x in part.items() if name not in ("type", "annotations")}
            yield self._item_event(f"{self._open}.done", **whole)
            yield self._item_event("content_part.done", part=part)
        item["status"] = status
        yield self._event("output_item.done", output_index=len(items) - 1, item=item)

    def end(self) -> Iterator[Json]:
        if self._finish_reason in (None, "abort", "error"):
            yield self.fail({"message": "the answer broke off before its end"})
            return
        if self._open is None:
            yield from self._add_text("output_text", "", [])
        if found := self.response.get("uncertainty"):
            # Clients drop the fields that they do not know. Some keep an item whole, and some the metadata.
            brief = {name: x for name, x in found.items() if name != "view"}
            self.response["output"][-1]["uncertainty"] = brief
            self.response["metadata"] = {**self.response["metadata"], "uncertainty": json.dumps(brief)}
        cut_off = self._finish_reason == "length"
        status = "incomplete" if cut_off else "completed"
        yield from self._close(status)
        self.response.update(status=status, incomplete_details={"reason": "max_output_tokens"} if cut_off else None)
        yield self._event(status, response=self.response)

    def fail(self, error: Json) -> Json:
        """The last event. It has an `error` of its own too, since that is what makes OpenAI's clients raise."""
        self.response.update(status="failed", error={"code": "server_error", "message": error.get("message")})
        return self._event("failed", response=self.response, error=error)


def _usage(usage: Json) -> Json:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": usage["total_tokens"],
    }
