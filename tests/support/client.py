"""Short ways to ask a running server, all through the `openai` client."""

import time

import psutil

from tests.support.data import mean_difference

HELLO = [{"role": "user", "content": "Hello"}]


def complete(server, prompt, soft_prompt=None, model="", **options):
    options = {"temperature": 0, "max_tokens": 24} | options
    extra = options.pop("extra_body", {}) | {"soft_prompt": soft_prompt}
    return server.client.completions.create(model=model, prompt=prompt, extra_body=extra, **options)


def chat(server, messages=HELLO, model="", **options):
    return server.client.chat.completions.create(model=model, messages=messages, **{"temperature": 0} | options)


def say(server, messages=HELLO, **options):
    return chat(server, messages, **options).choices[0].message.content


def pieces(stream):
    """The texts of a stream's chunks, from either route."""
    for chunk in stream:
        for choice in chunk.choices:
            if text := choice.delta.content if hasattr(choice, "delta") else choice.text:
                yield text


def prompt_logprobs(server, prompt, **options):
    return (
        complete(server, prompt, echo=True, logprobs=0, max_tokens=0, **options).choices[0].logprobs.token_logprobs[1:]
    )


def assert_matches(server, reference, tolerance, **options):
    """`reference` is an expected.json."""
    found = prompt_logprobs(server, reference["prompt_ids"], **options)
    assert mean_difference(found, reference["prompt_logprobs"]) <= tolerance
    if margins := reference.get("greedy_margins"):
        certain = next((index for index, margin in enumerate(margins) if margin < 0.1), len(margins))
        reply = complete(server, reference["prompt"], max_tokens=certain, **options)
        assert reply.usage.prompt_tokens == len(reference["prompt_ids"])
        assert reply.usage.completion_tokens == certain
        assert reference["greedy_text"].startswith(reply.choices[0].text)


def error_of(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return outcome


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_idle(pid):
    def busy_seconds():
        return sum(psutil.Process(pid).cpu_times()[:2])

    before = busy_seconds()
    time.sleep(0.4)
    return busy_seconds() - before < 0.05


def import_files(http, files):
    """As the page imports chats. Returns the HTML in which it tells of the outcome."""
    begun = http.post("/ui/import", json={"files": [[name, len(data)] for name, data in files.items()]}).json()
    http.post(f"/ui/import/{begun['id']}/piece?at=0", content=b"".join(files.values())).raise_for_status()
    wait_until(lambda: not http.get("/ui/import").json().get("running"))
    return http.get("/ui/import").json()["html"]
