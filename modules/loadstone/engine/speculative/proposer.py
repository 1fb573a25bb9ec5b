"""Proposes a reply's next tokens: from its own context, which costs nothing, or else by a draft model."""

from loadstone.engine.speculative.draft_model import DraftModel
from loadstone.engine.speculative.ngram import NgramProposer
from loadstone.engine.step_costs import StepCosts


class Proposer:
    def __init__(self, draft_model: DraftModel | None = None) -> None:
        self._draft_model = draft_model
        self._owner = ""
        self._following: tuple[list[int], NgramProposer] | None = None

    def propose(self, keys: list[int], owner: str, most: int, costs: StepCosts) -> list[int]:
        """Up to `most` tokens that may follow. `keys` is one list for the whole of a reply."""
        if self._following is None or self._following[0] is not keys:
            self._following = keys, NgramProposer(keys)
            if self._draft_model:
                self._draft_model.begin(keep_cache=owner == self._owner)
            self._owner = owner
        draft = self._following[1].propose(most, costs)
        return draft or (self._draft_model.propose(keys, most, costs) if self._draft_model else [])
