"""The one tool loop: the model writes, Loadstone runs the tool that it has called, and the model writes on."""

import json
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace

from loadstone.engine.events import End, Failure
from loadstone.extension.chain import Chain
from loadstone.files import whole_text
from loadstone.generation.dialects.dialect import HERMES
from loadstone.generation.hosted_tools import HostedTool, ToolHost
from loadstone.generation.parser import ParsedDelta
from loadstone.generation.rounds import Listener, ReplyEvent, Rounds
from loadstone.generation.stopping import Stop, Stopped
from loadstone.generation.tool_use import ToolUse
from loadstone.generation.tools import correction
from loadstone.message import ToolCall

MOST_CALLS = 5
MOST_CALLS_WITH_SERVERS = 30  # their work takes more steps, and a person is there to stop it


class ToolLoop:
    """A client's calls go to the client, and end the reply."""

    def __init__(
        self, rounds: Rounds, chain: Chain, tools: Mapping[str, HostedTool], host: ToolHost | None, stop: Stop
    ) -> None:
        self._rounds, self._chain, self._tools, self._host, self._stop = rounds, chain, tools, host, stop
        self._most_calls = MOST_CALLS_WITH_SERVERS if any(tool.server for tool in tools.values()) else MOST_CALLS

    def run(self, listener: Listener) -> End:
        """Until the model ends its turn with no call of a tool that is run here."""
        rounds, notes, made = self._rounds, self._chain.notes, 0
        total: End | None = None
        while True:
            end, calls = self._round(listener)
            total = end if total is None else _joined(total, end)
            if not (own := [call for call in calls if call.name not in rounds.clients_tools]):
                return total
            if len(own) < len(calls):  # the client would not send their results back
                notes.append("The extensions' tools were not run, as the reply also calls the client's.")
                return total
            made += len(own)
            if is_spent := made > self._most_calls:
                notes.append(f"A reply may call {self._most_calls} tools, so the last call was not made.")
            if is_spent or end.reason != "stop" or end.reply_tokens == rounds.request.max_tokens:
                form = HERMES if rounds.prompt.controls else rounds.prompt.dialect.calls  # control marks never show
                unmade = "".join(map(form.spelt, own))
                rounds.text += unmade
                listener(ParsedDelta(answer=unmade))
                return total
            try:
                for call in own:
                    self._use(call)
                self._stop.check()
            except Stopped:
                return replace(total, reason="cancelled")
            rounds.prepare_next(self._host.lease_model() if self._host else rounds.model, end.reply_tokens)
            self._record()  # a result may have been shortened
            self._note_unseen_pictures()

    def _round(self, listener: Listener) -> tuple[End, list[ToolCall]]:
        """How it ended, and all its calls. The listener is shown only the client's."""
        found, clients, ended = list[ToolCall](), self._rounds.clients_tools, Future[End | Failure]()

        def listen(event: ReplyEvent) -> None:
            if isinstance(event, End | Failure):
                ended.set_result(event)
                return
            if isinstance(event, ParsedDelta):
                found.extend(event.calls)
                calls = [call for call in event.calls if call.name in clients]
                event = replace(event, calls=calls, pieces=[one for one in event.pieces if one.name in clients])
            listener(event)

        cancel = self._rounds.run(listen)
        if not self._stop.wait(ended):
            cancel()
        if isinstance(ending := ended.result(), Failure):
            raise ending.error
        self._chain.scripts_failed(ending.failed_scripts)
        return replace(ending, reason="cancelled") if self._stop.is_set and found else ending, found

    def _use(self, call: ToolCall) -> None:
        """A mistake in the call is its result, so that the model can try again."""
        rounds, host, stop = self._rounds, self._host, self._stop
        arguments = json.dumps(call.arguments, ensure_ascii=False) if call.name else call.arguments["written"]
        use = ToolUse(call.name, whole_text(arguments), at=len(rounds.text), status="running")
        if (tool := self._tools.get(call.name)) is None:
            unknown = f"Error: there is no function named {call.name}."
            mistake = unknown if call.name else correction(rounds.prompt.dialect.calls)
            self._add(replace(use, result=mistake, status="failed"))
            return
        if host and tool.server:
            host.release_model()
            use = replace(use, server=tool.server, tool=tool.function.name)
        if host and host.tools and tool.server and not host.tools.is_allowed(tool):
            approval = host.tools.ask(tool, len(rounds.tool_uses))
            self._add(replace(use, status="waiting"))
            if not stop.result(approval):
                self._change(status="refused")
                return
            stop.check()
            self._change(status="running")
        else:
            stop.check()
            self._add(use)
        output = stop.result(tool.start(use.parsed_arguments or {}))
        pictures = [*map(host.keep_picture, output.images)] if host else []
        self._change(result=output.text, pictures=pictures, status="failed" if output.is_error else "done")

    def _add(self, use: ToolUse) -> None:
        self._rounds.tool_uses += (use,)
        self._record()

    def _change(self, **changes: object) -> None:
        self._rounds.change_last_use(**changes)
        self._record()

    def _record(self) -> None:
        if self._host:
            self._host.record()

    def _note_unseen_pictures(self) -> None:
        model, notes = self._rounds.model, self._chain.notes
        note = f"{model.name} cannot see pictures, so it was only told that the tool gave one."
        if self._rounds.tool_uses[-1].pictures and not model.capabilities.pictures and note not in notes:
            notes.append(note)


def _joined(first: End, second: End) -> End:
    return replace(
        first,
        reason=second.reason,
        prompt_tokens=second.prompt_tokens,
        reply_tokens=first.reply_tokens + second.reply_tokens,
        reasoning_tokens=first.reasoning_tokens + second.reasoning_tokens,
        reply_seconds=first.reply_seconds + second.reply_seconds,
    )
