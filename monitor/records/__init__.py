"""The data model, and each file format with its writer and its reader."""
