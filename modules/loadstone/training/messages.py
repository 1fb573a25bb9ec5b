"""What a training process is given, and what it sends back."""

from dataclasses import dataclass

from loadstone.softprompts.soft_prompt import FloatArray
from loadstone.training.examples import Example
from loadstone.training.lora_files import LoraLayout
from loadstone.training.options import TrainingOptions
from loadstone.training.plans import TrainingLoadPlan


@dataclass(frozen=True)
class State:
    """All that it takes to go on after a step. The order of the examples follows from the seed."""

    step: int
    values: FloatArray  # what is trained
    memory: FloatArray  # the optimizer's


@dataclass(frozen=True)
class Plan:
    """Everything that the training process needs for one run."""

    load_plan: TrainingLoadPlan
    options: TrainingOptions
    trained: tuple[Example, ...]
    held_out: tuple[Example, ...]
    system_prompt: str = ""  # if given, the examples are questions, and the model's replies under it are learnt
    start: FloatArray | None = None
    document: str = ""  # if given, the examples are questions that were made up on it
    resumed: State | None = None
    best: tuple[float, FloatArray] | None = None  # the lowest held-out loss so far, and that step's values
    in_background: bool = False  # it leaves the CPU to whatever else wants it


@dataclass(frozen=True)
class Begun:
    """Sent once, before the first step."""

    device: str
    notes: tuple[str, ...]
    learning_rate: float
    loss_without: float
    held_out: tuple[Example, ...]  # with their replies
    questions: tuple[str, ...]
    replies_without: tuple[str, ...]
    prompt_tokens: int  # of the system prompt, or the document
    lora: LoraLayout | None = None


@dataclass(frozen=True)
class Stepped:
    step: int
    state: State | None  # a large one is sent only now and then, and with every held-out loss
    loss: float | None  # None for the start, which is only checked
    held_out_loss: float | None
    replies: tuple[str, ...] | None


@dataclass(frozen=True)
class Finished:
    pass


Update = Begun | Stepped | Finished
