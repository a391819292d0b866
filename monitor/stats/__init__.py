"""From tensors to numbers. Nothing here knows of hooks, frameworks or files."""
