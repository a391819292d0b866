"""What the parts of one model are called in another: by a user's file, and between PyTorch and MindSpore."""
