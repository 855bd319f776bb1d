"""Where an operator arrives, and the ways that it can take from there."""
