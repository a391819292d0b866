"""`cc_codeline` and `cc_log_only`: which collectives are read, by the place that calls them."""

from __future__ import annotations

import os
import re
import sys
import traceback

from monitor.config.settings import Communication
from monitor.messages import logger
from monitor.recording.identity import OWN_DIRECTORY


class CollectiveSites:
    def __init__(self, options: Communication, framework_directory: str) -> None:
        self._patterns = list(map(re.compile, options.cc_codeline))
        self._only_logs = options.cc_log_only
        self._libraries = (os.path.join(framework_directory, ""), OWN_DIRECTORY)
        self._logged: set[str] = set()

    def is_chosen(self, function: str) -> bool:
        if not (self._patterns or self._only_logs):
            return True
        frames = [f"{frame.f_code.co_filename}[{line}]" for frame, line in traceback.walk_stack(sys._getframe())]
        if not self._only_logs:
            return any(pattern.search(frame) for pattern in self._patterns for frame in frames)
        site = f"{function} at {next((one for one in frames if not one.startswith(self._libraries)), 'C++')}"
        if site not in self._logged:
            self._logged.add(site)
            logger.info("The job calls %s.", site)
        return False
