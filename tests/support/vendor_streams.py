"""Responses and Messages streams for `ModelServer`, from the replies that it takes for Chat."""

import json

from tests.support.model_server import Raw


def sse(events):
    lines = (f"event: {e['type']}\ndata: {json.dumps(e, ensure_ascii=False)}\n\n" for e in events)
    return "".join(lines).encode()


def halves(text):
    return [piece for piece in (text[: len(text) // 2], text[len(text) // 2 :]) if piece]


def _calls(reply):
    for number, call in enumerate(reply.get("tool_calls", ())):
        given = call.get("arguments", {})
        text = given if isinstance(given, str) else json.dumps(given)
        yield call.get("id", f"call_{number}"), call["name"], text


def anthropic_events(reply):
    blocks = []
    if "reasoning" in reply:
        deltas = [{"type": "thinking_delta", "thinking": p} for p in halves(reply["reasoning"])]
        deltas.append({"type": "signature_delta", "signature": f"SIG {reply['reasoning']}"})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    blocks += [(block, []) for block in reply.get("extra", ())]
    if "content" in reply:
        deltas = [{"type": "text_delta", "text": piece} for piece in halves(reply["content"])]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for call_id, name, text in _calls(reply):
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in halves(text)]
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
    usage = {"input_tokens": 10, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 20}
    message = {"id": "m1", "type": "message", "role": "assistant", "model": "claude-x-20260101"}
    message |= {"content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    events = [{"type": "message_start", "message": message}, {"type": "ping"}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stop = reply.get("stop", "tool_use" if "tool_calls" in reply else "end_turn")
    usage = {"output_tokens": 9, "output_tokens_details": {"thinking_tokens": 4}}
    events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage})
    return [*events, {"type": "message_stop"}]


def _responses_items(reply):
    """Each item as it begins, the events that fill it, and the item when done."""
    if "reasoning" in reply:
        thought, place = reply["reasoning"], {"summary_index": 0}
        item = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "EN"}
        part = {"type": "summary_text", "text": thought}
        steps = [("reasoning_summary_part.added", {**place, "part": {**part, "text": ""}})]
        steps += [("reasoning_summary_text.delta", {**place, "delta": p}) for p in halves(thought)]
        yield item, steps, {**item, "summary": [part], "encrypted_content": f"ENC {thought}"}
    for item in reply.get("extra", ()):
        yield item, [], item
    if text := reply.get("content") or reply.get("refusal"):
        kind, field = ("output_text", "text") if "content" in reply else ("refusal", "refusal")
        phase = "commentary" if "tool_calls" in reply else "final_answer"
        item = {"type": "message", "id": "msg_1", "role": "assistant", "phase": phase}
        item |= {"status": "in_progress", "content": []}
        part = {"type": kind, field: text} | ({"annotations": []} if field == "text" else {})
        place = {"content_index": 0}
        steps = [("content_part.added", {**place, "part": {**part, field: ""}})]
        steps += [(f"{kind}.delta", {**place, "delta": p, "logprobs": []}) for p in halves(text)]
        yield item, steps, {**item, "status": "completed", "content": [part]}
    for call_id, name, text in _calls(reply):
        item = {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": name}
        steps = [("function_call_arguments.delta", {"delta": piece}) for piece in halves(text)]
        yield {**item, "arguments": ""}, steps, {**item, "arguments": text, "status": "completed"}


def responses_events(reply):
    response = {"id": "resp_1", "object": "response", "created_at": 0, "model": "gpt-x-2026-01-01"}
    response |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "error": None}
    events, output = [("created", {"response": {**response, "output": []}})], []
    for index, (begun, steps, done) in enumerate(_responses_items(reply)):
        place = {"output_index": index}
        events.append(("output_item.added", {**place, "item": begun}))
        events += [(kind, {**place, "item_id": begun["id"], **step}) for kind, step in steps]
        events.append(("output_item.done", {**place, "item": done}))
        output.append(done)
    usage = {"input_tokens": 100, "output_tokens": 9, "total_tokens": 109}
    usage["input_tokens_details"] = {"cached_tokens": 70, "cache_write_tokens": 20}
    usage["output_tokens_details"] = {"reasoning_tokens": 4}
    status = "incomplete" if "stop" in reply else "completed"
    response |= {"status": status, "output": output, "usage": usage}
    response["incomplete_details"] = {"reason": reply["stop"]} if "stop" in reply else None
    events.append((status, {"response": response}))
    return [
        {"type": f"response.{kind}", "sequence_number": number, **fields}
        for number, (kind, fields) in enumerate(events)
    ]


def as_anthropic(**reply):
    return Raw(sse(anthropic_events(reply)))


def as_responses(**reply):
    return Raw(sse(responses_events(reply)))
