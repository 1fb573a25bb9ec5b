"""The processes that run a model together with its worker, on this machine or on others."""
