"""The generation loop that runs in a model's worker: scheduling, prefix reuse, sampling and speculation."""
