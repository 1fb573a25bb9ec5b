"""What a run learns from, as samples: the user's examples, or the model's own replies under a system prompt."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from loadstone.engine.sampling import Sampling
from loadstone.engine.text_stream import TextStream
from loadstone.errors import LoadstoneError
from loadstone.generation.prompts import end_tokens
from loadstone.generation.sandbox import TemplateSandbox
from loadstone.generation.templates import as_plain_text, plain_stops
from loadstone.message import Message
from loadstone.runtimes.opening import open_tokenizer
from loadstone.tasks import Report
from loadstone.training.examples import Example, as_chats
from loadstone.training.messages import Plan
from loadstone.training.samples import Sample, SampleEncoder
from loadstone.training.trainer.network import Network
from loadstone.training.trainer.rehearsal import Rehearsal

_SHOWN, _SHOWN_TOKENS, _OPENING_TOKENS = 2, 32, 10


@dataclass(frozen=True)
class TrainingSet:
    trained: list[Sample]
    held_out: list[Sample]
    held_out_examples: tuple[Example, ...]
    notes: tuple[str, ...] = ()
    rehearsed: Sequence[Sample] = ()  # general questions, with the model's own replies


class Teacher:
    """Makes a run's samples, and the trial replies that are shown while it trains."""

    def __init__(self, plan: Plan, network: Network, sandbox: TemplateSandbox, num_virtual_tokens: int) -> None:
        self._plan, self._network, self._num_virtual_tokens = plan, network, num_virtual_tokens
        self.tokenizer = open_tokenizer(plan.load_plan.tokenizer)
        facts = self.tokenizer.facts
        self.encoder = SampleEncoder(sandbox, facts, self.tokenizer.encode)
        self._ends = plan.load_plan.end_tokens | facts.end_tokens | end_tokens(sandbox, facts)
        self._token_budget = plan.load_plan.context_length - num_virtual_tokens
        if self._token_budget < 2:
            raise LoadstoneError(
                f"{num_virtual_tokens} vectors fill the model's context of {plan.load_plan.context_length} tokens. "
                "Use fewer."
            )
        self._longest = min(plan.options.max_length, self._token_budget)
        self._shown = [self._opening(example) for example in plan.held_out[:_SHOWN]]
        self._shown = [shown for shown in self._shown if len(shown[1]) + _SHOWN_TOKENS <= self._token_budget]

    @property
    def questions(self) -> tuple[str, ...]:
        return tuple(text for text, _ in self._shown)

    def training_set(self, report: Report) -> TrainingSet:
        plan = self._plan
        if plan.system_prompt:
            return self._distilled(report)
        report("Reading the examples", None)
        longest = self._longest
        examples = as_chats(plan.trained, plan.options.seed) if plan.document else plan.trained
        trained, notes = self.encoder.samples(examples, longest)
        held_out, held_out_notes = self.encoder.samples(plan.held_out, longest)
        rehearsal = Rehearsal(plan, self._network, self.encoder, self.tokenizer, self._ends, longest)
        rehearsed = rehearsal.samples(trained, report) if plan.options.rehearsal else ()
        return TrainingSet(trained, held_out, plan.held_out, (*notes, *held_out_notes), rehearsed)

    def readings(self, count: int) -> list[list[Sample]]:
        """For each statement of a document, up to `count` samples whose reply is whole."""
        plan, statements = self._plan, dict[str, list[Example]]()
        for example in random.Random(plan.options.seed).sample(plan.trained, len(plan.trained)):
            if not example.unfinished:
                statements.setdefault(example.where, []).append(example)
        return [self.encoder.samples(examples[:count], self._longest)[0] for examples in statements.values()]

    def replies(self, prefix: torch.Tensor) -> tuple[str, ...]:
        prompts = [tokens for _, tokens in self._shown]
        written = self._network.write(prefix, prompts, [Sampling(0)] * len(prompts), _SHOWN_TOKENS, self._ends)
        texts = (self._text(reply.tokens, chat=not self._plan.held_out[0].text) for reply in written)
        return tuple(text + ("" if ended else "…") for text, ended in texts)

    def own_words(self, count: int) -> Sequence[int]:
        """Tokens to start from: the data, as a system prompt. They harm the model's knowledge less than random ones."""
        plan, examples = self._plan, self._plan.trained[:count]
        if examples[0].text:
            return self.tokenizer.encode(as_plain_text(self.tokenizer.facts, " ".join(e.text for e in examples)))
        text = (
            plan.system_prompt
            or plan.document[: 16 * count]
            or " ".join(example.turns[-1].content for example in examples)
        )
        return self.encoder.prompt([Message("system", text), Message("user", "Hello")])

    def _distilled(self, report: Report) -> TrainingSet:
        plan, options = self._plan, self._plan.options
        questions = [*plan.held_out, *plan.trained]
        prompts = [
            self.encoder.prompt([Message("system", plan.system_prompt), *question.turns]) for question in questions
        ]
        plain = [self.encoder.prompt(question.turns) for question in questions]
        for question, full, own in zip(questions, prompts, plain, strict=True):
            needed = max(len(full), self._num_virtual_tokens + len(own)) + options.reply_length
            if needed > plan.load_plan.context_length:
                raise LoadstoneError(
                    f"The system prompt, the question in {question.where} and a reply take {needed:,} tokens, and the "
                    f"model's context holds {plan.load_plan.context_length:,}. Shorten them, or lower reply_length."
                )
        # From the model's own distribution: tamer replies are more alike, and teach less about new ones.
        samplings = [Sampling(seed=options.seed + index) for index in range(len(prompts))]
        written = self._network.write(
            self._network.embed([]),
            prompts,
            samplings,
            options.reply_length,
            self._ends,
            lambda fraction: report("Asking the model, under the whole system prompt", fraction),
        )
        samples, examples = [], []
        for question, prompt, reply in zip(questions, plain, written, strict=True):
            scored = tuple(range(len(prompt), len(prompt) + len(reply.tokens)))
            teacher = torch.stack(reply.choices), torch.stack(reply.logprobs)
            samples.append(Sample((*prompt, *reply.tokens), scored, teacher))
            text, ended = self._text(reply.tokens, chat=True)
            examples.append(
                replace(question, turns=(*question.turns, Message("assistant", text)), unfinished=not ended)
            )
        count = len(plan.held_out)
        return TrainingSet(samples[count:], samples[:count], tuple(examples[:count]))

    def _opening(self, example: Example) -> tuple[str, Sequence[int]]:
        if example.text:
            words = " ".join(example.text.split()[:_OPENING_TOKENS])[:80]
            return f"{words}…", self.tokenizer.encode(words)
        first = next(
            (at for at, turn in enumerate(example.turns) if turn.role == "assistant" and at), len(example.turns)
        )
        return example.turns[first - 1].content, self.encoder.prompt(example.turns[:first])

    def _text(self, tokens: Sequence[int], chat: bool) -> tuple[str, bool]:
        """A reply as the chat would show it, and whether it came to its end."""
        facts = self.tokenizer.facts
        stream = TextStream(plain_stops(facts) if chat and facts.chat_template is None else ())
        control, text = set(facts.control_tokens.values()) | self._ends, ""
        for token in tokens:
            if not stream.stopped:
                text += stream.push(b"" if token in control else self.tokenizer.piece(token)).text
        return (text + stream.finish().text).strip(), stream.stopped or tokens[-1] in self._ends
