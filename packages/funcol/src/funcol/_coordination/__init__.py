"""How the members of a group meet and wait for each other, whatever carries their data."""
