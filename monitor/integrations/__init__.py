"""Callbacks for trainers. Each module loads its trainer's library, so none is imported here."""
