"""General questions with the model's own replies, mixed into training so that it keeps what it knew."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from loadstone.engine.sampling import Sampling
from loadstone.engine.tokenizers.base import Tokenizer
from loadstone.tasks import Report
from loadstone.training.data_files import general_questions
from loadstone.training.messages import Plan
from loadstone.training.packing import shared_start
from loadstone.training.samples import Sample, SampleEncoder
from loadstone.training.trainer.network import Network, Written

_REPLY_TOKENS, _REPLY_TOKENS_IN_A_STYLE = 12, 20
_WEIGHT, _WEIGHT_IN_A_STYLE = 3, 2
_COMMON_SHARE = 0.08  # a token that is in more of the replies than this is grammar, not knowledge


@dataclass(frozen=True)
class Rehearsal:
    plan: Plan
    network: Network
    encoder: SampleEncoder
    tokenizer: Tokenizer
    ends: frozenset[int]
    longest: int

    def samples(self, trained: Sequence[Sample], report: Report) -> list[Sample]:
        """A document should change nothing about these replies. Examples may change how they say it, but not what."""
        plan, options = self.plan, self.plan.options
        length = _REPLY_TOKENS if plan.document else _REPLY_TOKENS_IN_A_STYLE
        questions = general_questions(only_facts=not plan.document)[: options.steps * options.rehearsal]
        prompts = [self.encoder.prompt(question.turns) for question in questions]
        prompts = [prompt for prompt in prompts if len(prompt) + 2 * length <= self.longest]
        written = self.network.write(
            self.network.embed([]),
            prompts,
            [Sampling(0)] * len(prompts),
            length,
            self.ends,
            lambda fraction: report("Asking the model general questions", fraction),
        )
        if plan.document:
            return [
                _sample(prompt, reply, 0, range(len(reply.tokens)), _WEIGHT)
                for prompt, reply in zip(prompts, written, strict=True)
            ]
        opening = shared_start([sample.tokens[sample.scored[0] : -1][: length // 2] for sample in trained])
        uses = Counter(token for reply in written for token in {*reply.tokens})
        common = {token for token, count in uses.items() if count > max(2, _COMMON_SHARE * len(written))} | self.ends
        samples = (
            self._in_style(prompt, opening, reply, common) for prompt, reply in zip(prompts, written, strict=True)
        )
        return [sample for sample in samples if sample]

    def _in_style(
        self, prompt: Sequence[int], opening: Sequence[int], reply: Written, common: set[int]
    ) -> Sample | None:
        """The reply follows the words that every example opens with, and only its telling tokens are scored."""
        first = reply.tokens[:1]
        if opening and (word := self.tokenizer.piece(first[0]).decode(errors="ignore").strip()):
            first = [*self.tokenizer.split(f" {word.lower() if first[0] in common else word}")]
        telling = [at for at, token in enumerate(reply.tokens) if at and token not in common]
        return _sample((*prompt, *opening, *first), reply, 1, telling, _WEIGHT_IN_A_STYLE) if telling else None


def _sample(before: Sequence[int], reply: Written, start: int, scored: Sequence[int], weight: float) -> Sample:
    """`before`, then the reply from its token `start`. `scored` counts from the reply's own first token."""
    teacher = torch.stack([reply.choices[at] for at in scored]), torch.stack([reply.logprobs[at] for at in scored])
    tokens = (*before, *reply.tokens[start : scored[-1] + 1])
    return Sample(tokens, tuple(len(before) + at - start for at in scored), teacher, weight)
