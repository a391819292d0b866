"""These run in an environment of their own, which has MindSpore and no torch: see the Makefile."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("mindspore") else ["*"]
