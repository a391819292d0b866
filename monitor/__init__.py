"""Records training, inside the training process."""
