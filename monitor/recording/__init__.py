"""The life of a step, from its first row to the disk, the same for every framework."""
