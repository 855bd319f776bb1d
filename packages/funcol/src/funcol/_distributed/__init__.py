"""The "funcol" back end of `torch.distributed`."""
