"""Reads attention from the calls that compute it: a file for each library, which turns a call into its logits.

No library is imported, nothing communicates, and nothing waits for a device.
"""
