"""Pipelines: a model in stages, run by the schedules of `torch.distributed.pipelining`."""
