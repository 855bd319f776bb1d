"""Whether the ranks agree: on the values that count as equal, and on what a collective carries."""
