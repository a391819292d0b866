"""Everything that touches MindSpore."""
