"""Random operators: one generator for a mesh, and each rank's part of what it draws."""
