"""Dumps from inside MindSpore's compiled graphs: cells, saved values and kernels."""

from monitor.mindspore.dump.graph.graphs import Graphs

__all__ = ["Graphs"]
