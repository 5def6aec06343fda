import json

import pytest

from minimal_agents.providers.http.failures import classify


def body(message, **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize("status", [200, 400, 500])
@pytest.mark.parametrize(
    "error",
    [
        body("no", code="context_length_exceeded"),
        body("This model's maximum context length is 65536 tokens"),
        body("prompt is too long: 210000 tokens"),
        body("input length and `max_tokens` exceed context limit: 1 + 2 > 2"),
        body("Range of input length should be [1, 30720]"),
        body("Your request exceeded model token limit: 8192"),
        body("超长", code="1261"),
        [body("The input token count (9) exceeds the maximum")],
        body("the model only supports up to 8192"),
        body("no", type="exceed_context_size_error"),
        body("the request exceeds the available context size"),
        {"error": "the model is loaded with context length of only 4096"},
        {"error": "Context size has been exceeded"},
        {"error": "tokens to keep is greater than the context length"},
        body("context window exceeds limit"),
        body("Input is too long for requested model"),
        body("This model's maximum prompt length is 131072"),
        body("Please reduce the length of the messages"),
        body("no user query found in messages"),
        body("the prompt is longer than the context length currently available"),
        body("the input length exceeds the context length"),
        body(
            "Provider returned error",
            metadata={"raw": json.dumps(body("exceeds the maximum allowed input length"))},
        ),
    ],
)
def test_overflow_is_known_by_any_wording_and_never_retried(status, error):
    failure = classify(status, error)
    assert (failure.fault, failure.retries) == ("overflow", 0)


@pytest.mark.parametrize(
    ("status", "error", "fault"),
    [
        (429, body("check your billing", code="insufficient_quota"), "quota"),
        (429, body("billing, see error-code#token-limit", code="insufficient_quota"), "rate_limit"),
        (429, body("no", code="1113", type="rate_limit_error"), "quota"),
        (429, body("suspended due to insufficient balance"), "quota"),
        (429, body("slow down", type="rate_limit_reached_error"), "rate_limit"),
        (429, body("quota", details=[{"quotaId": "RequestsPerMinute"}]), "rate_limit"),
        (429, body("quota", details=[{"quotaId": "RequestsPerDay"}]), "quota"),
        (429, body("limit: 0", details=[{"quotaId": "RequestsPerMinute"}]), "quota"),
        (429, body("Allocated quota exceeded"), "rate_limit"),
        (429, body("Free allocated quota exceeded"), "quota"),
        (403, body("no", code="AllocationQuota.FreeTierOnly"), "quota"),
        (400, body("no", code="billing_hard_limit_reached"), "quota"),
        (400, body("You have reached your specified API usage limits"), "quota"),
        (403, body("Key limit exceeded"), "quota"),
        (402, body("Pay up"), "quota"),
        (529, body("Overloaded"), "server"),
        (502, "<html>Bad gateway</html>", "server"),
        (200, body("upstream unavailable", code=502), "server"),
        (200, body("no", code=401), "auth"),
        (400, body("Content Exists Risk"), "moderation"),
        (400, body("rejected because it was considered high risk"), "moderation"),
        (400, body("API key not valid"), "auth"),
        (400, body("Model Not Exist"), "unknown_model"),
        (404, body("model 'x' not found, try pulling it first"), "unknown_model"),
        (404, body("The model `x` does not exist."), "unknown_model"),
        (404, "404 page not found", "unreachable"),
        (400, body("Invalid max_tokens value, the valid range is [1, 8192]"), "bad_request"),
        (400, body("Range of max_tokens should be [1, 8192]"), "bad_request"),
        (400, body("invalid temperature: only 1 is allowed"), "bad_request"),
        (422, {"detail": [{"msg": "bad", "input": "my prompt is too long"}]}, "bad_request"),
    ],
)
def test_status_and_body_together_decide_the_fault(status, error, fault):
    failure = classify(status, error)
    assert failure.fault == fault
    assert (failure.retries != 0) == (fault in ("rate_limit", "server"))


@pytest.mark.parametrize(
    ("error", "headers", "wait"),
    [
        (body("x", details=[{"retryDelay": "26s"}]), {}, 26),
        ("", {"retry-after": "3"}, 3),
        ("", {"retry-after": "3", "retry-after-ms": "250"}, 0.25),
        ("", {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ("", {"retry-after": "soon"}, None),
    ],
)
def test_the_wait_that_the_server_asks_for_is_read(error, headers, wait):
    assert classify(429, error, headers).wait == wait
