"""Context parallelism: a sequence that stays sharded through attention."""
