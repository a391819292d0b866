"""Small real training jobs: sick ones, each with the answer that a diagnosis should give, and healthy ones."""
