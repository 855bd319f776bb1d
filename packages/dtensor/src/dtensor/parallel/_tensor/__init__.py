"""Tensor parallelism: styles that shard one layer each, and plans of them."""
