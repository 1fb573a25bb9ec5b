"""A chat that goes on, is regenerated and is edited, and then a new one: each should come mostly from the cache."""

from tests.support.client import chat
from tests.support.data import mean_difference

SYSTEM = {"role": "system", "content": "You keep the harbour's log, and answer in a few plain words. " * 4}


def user(text):
    return {"role": "user", "content": text}


def assert_reads_little_again(server, soft_prompt=None):
    def ask(*messages):
        options = {"max_tokens": 6, "logprobs": True, "extra_body": {"soft_prompt": soft_prompt}}
        reply = chat(server, [SYSTEM, *messages], logit_bias={0: -100, 1: -100, 2: -100}, **options)
        share = reply.usage.prompt_tokens_details.cached_tokens / reply.usage.prompt_tokens
        return share, [token.logprob for token in reply.choices[0].logprobs.content]

    earlier = user("When is high water? " * 6), {"role": "assistant", "content": "<think>Hm.</think>At noon."}
    ask(earlier[0])
    next_turn, edited, new_chat = (*earlier, user("And the next day?")), (*earlier, user("Why?")), (user("Hello"),)
    shares, scores = zip(*(ask(*messages) for messages in (next_turn, next_turn, edited, new_chat)), strict=True)
    assert min(shares) > 0.7
    assert mean_difference(scores[0], scores[1]) < 0.002
