"""Expert parallelism: splitting the stacked weights of a mixture of experts."""
