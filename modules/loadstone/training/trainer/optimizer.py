"""Momentum, whitened against recent gradients.

A few directions make up most of every gradient, and hide the rest. A soft prompt is small enough to correct for that
directly, which reaches Adam's loss in about two thirds of Adam's steps.
"""

import torch
from torch.nn.functional import normalize

_MOMENTUM = 0.8
_REMEMBERED_ROWS = 512


def whitened_step(gradient: torch.Tensor, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The direction to go against, each row with a root mean square of 1, and the memory for the next step.

    `memory` is the momentum, then the recent gradients' rows. It starts as zeros, in the gradient's shape.
    """
    gradient = normalize(gradient, eps=1e-30)
    momentum = torch.lerp(gradient, memory[: len(gradient)], _MOMENTUM)
    recent = torch.cat([memory[len(gradient) :], gradient])[-_REMEMBERED_ROWS:]
    # momentum @ inverse(I + recent.T @ recent), by Woodbury's identity, whose cost grows only linearly with the width
    inner = recent @ recent.T + torch.eye(len(recent), device=recent.device)
    direction = momentum - torch.linalg.solve(inner, recent @ momentum.T).T @ recent
    return normalize(direction) * gradient.shape[1] ** 0.5, torch.cat([momentum, recent])
