"""Finds the call that made a NaN: by running a module again under the dump, or by dumping the steps that follow."""
