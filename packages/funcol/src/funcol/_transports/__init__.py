"""The ways in which a group's data can travel, all behind `interface.Transport`."""
