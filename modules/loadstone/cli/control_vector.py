"""What `loadstone softprompt steer` does."""

from loadstone.cli.common import harmless, shown_task
from loadstone.shared import SharedState
from loadstone.training.control_vectors import SAMPLE_QUESTION, ControlVectorMaker


def make_control_vector(shared: SharedState, name: str, model: str, toward: str, away_from: str) -> None:
    maker = ControlVectorMaker(shared.models, shared.soft_prompts, shared.prompter)
    with shown_task("Making a control vector") as task:
        made = maker.make(name, model, toward, away_from, task)
    lines = [SAMPLE_QUESTION, *(f"  At {at:2}: {' '.join(reply.split())}" for at, reply in made.replies.items())]
    for line in (*lines, f"Saved as {made.name}, in {shared.soft_prompts.folder}."):
        print(harmless(line))
