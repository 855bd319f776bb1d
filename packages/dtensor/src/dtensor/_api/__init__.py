"""The public functions, and what they share with the packages that are built on them."""
