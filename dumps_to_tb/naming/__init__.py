"""What the parts of one model are called in another: under wrappers, by a user's file, and in a port."""
