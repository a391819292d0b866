"""Turns rows into what charts show, as plain JSON values of bounded size.

Wherever rows are merged (micro-steps, calls, neighbouring steps, layers or ranks) the most extreme one stands for them
all, so that one spike or one NaN is never averaged away.
"""
