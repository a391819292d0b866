"""The part of a dump that knows no framework: names, filters, stacks, values and the disk budget."""
