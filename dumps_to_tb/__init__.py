"""Reads what the monitor and the debugger wrote, with no framework installed."""

from dumps_to_tb.csv2tb import csv2tensorboard_by_step
from dumps_to_tb.dump import Dump, load_dump
from dumps_to_tb.run import Run, load_run
from monitor.records.incidents import Incident

__all__ = ["Dump", "Incident", "Run", "csv2tensorboard_by_step", "load_dump", "load_run"]
