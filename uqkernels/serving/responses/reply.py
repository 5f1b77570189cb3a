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
# The chat API's reasons for an answer that is not whole, with this API's, which has none for a loop.
_CUT_OFF = {"length": "max_output_tokens", "content_filter": "content_filter", "repetition": None}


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
        self._open: str | None = None  # the kind of part that the last item holds, unless that is a call
        self._calls: dict[int, int] = {}  # from a call's number to its place in the output
        self._logprobs: list[Json] = []  # of tokens that have given no text yet, such as half a character

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str, place: int = -1, **fields: object) -> Json:
        items = self.response["output"]
        part = {} if items[place]["type"] == "function_call" else {"content_index": 0}
        return self._event(kind, item_id=items[place]["id"], output_index=place % len(items), **part, **fields)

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
            self._logprobs += map(_logprob, (choice.get("logprobs") or {}).get("content") or ())
            for kind, (_, _, keys) in _PARTS.items():
                if text := next(filter(None, map(message.get, keys)), ""):
                    yield from self._add_text(kind, text)
            if any(map(message.get, ("tool_calls", *_PARTS["reasoning_text"][2]))):
                self._logprobs = []  # only text has a place for them
            for number, call in enumerate(message.get("tool_calls") or ()):
                yield from self._add_call(call.get("index", number), call)
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            if message.get("uncertainty"):
                self.response["uncertainty"] = message["uncertainty"]

    def _begin(self, holds: str | None, item: Json) -> Iterator[Json]:
        """Ends the text before it. A call stays open to the end, since the pieces of several may come in turns."""
        items = self.response["output"]
        if self._open is not None:
            yield from self._close(len(items) - 1, "completed")
        self._open = holds
        items.append({**item, "status": "in_progress"})
        yield self._event("output_item.added", output_index=len(items) - 1, item=items[-1])

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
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
        beside = {}
        if is_output:
            part["logprobs"] += self._logprobs
            beside["logprobs"], self._logprobs = self._logprobs, []
        yield self._item_event(f"{kind}.delta", -1, delta=text, **beside)

    def _add_call(self, number: int, call: Json) -> Iterator[Json]:
        function, items, call_id = call.get("function") or {}, self.response["output"], call.get("id")
        place = self._calls.get(number)
        # Some engines give all their calls one number, or none.
        if place is None or (function.get("name") and call_id and call_id != items[place]["call_id"]):
            place = self._calls[number] = len(items)
            names = {"id": _new_id("fc"), "call_id": call_id or _new_id("call"), "name": function.get("name")}
            yield from self._begin(None, {"type": "function_call", **names, "arguments": ""})
        if arguments := function.get("arguments"):
            items[place]["arguments"] += arguments
            yield self._item_event("function_call_arguments.delta", place, delta=arguments)

    def _close(self, place: int, status: str) -> Iterator[Json]:
        item = self.response["output"][place]
        if item["type"] == "function_call":
            call = {"name": item["name"], "arguments": item["arguments"]}
            yield self._item_event("function_call_arguments.done", place, **call)
        else:
            (part,) = item["content"]
            whole = {name: x for name, x in part.items() if name not in ("type", "annotations")}
            yield self._item_event(f"{part['type']}.done", place, **whole)
            yield self._item_event("content_part.done", place, part=part)
        item["status"] = status
        yield self._event("output_item.done", output_index=place, item=item)

    def end(self) -> Iterator[Json]:
        if self._finish_reason in (None, "abort", "error"):
            yield self.fail({"message": "the answer broke off before its end"})
            return
        items = self.response["output"]
        if not items or (self._logprobs and self._open == "output_text"):
            yield from self._add_text("output_text", "")
        if found := self.response.get("uncertainty"):
            # Clients drop the fields that they do not know. Some keep an item whole, and some the metadata.
            brief = {name: x for name, x in found.items() if name != "view"}
            items[-1]["uncertainty"] = brief
            self.response["metadata"] = {**self.response["metadata"], "uncertainty": json.dumps(brief)}
            # pydantic-ai keeps neither. It does keep this object whole, and "unavailable" is true of us.
            self.response["prompt_cache_diagnostics"] = {"type": "unavailable", "uncertainty": brief}
        details = {"reason": _CUT_OFF[self._finish_reason]} if self._finish_reason in _CUT_OFF else None
        status = "incomplete" if details else "completed"
        for place, item in enumerate(items):
            if item["status"] == "in_progress":
                yield from self._close(place, status if item is items[-1] else "completed")
        self.response.update(status=status, incomplete_details=details)
        yield self._event(status, response=self.response)

    def fail(self, error: Json) -> Json:
        """The last event. It has an `error` of its own too, since that is what makes OpenAI's clients raise."""
        self.response.update(status="failed", error={"code": "server_error", "message": error.get("message")})
        return self._event("failed", response=self.response, error=error)


def _usage(usage: Json) -> Json:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    read, written = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": usage.get("total_tokens") or read + written,
    }
