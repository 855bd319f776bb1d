"""Running the function once: its arguments, each operator and read, and its results."""
