"""Records training, inside the training process.

Each name is loaded when it is first asked for, since the readers and the online courier import this package too.
"""

import importlib
from typing import TYPE_CHECKING, Any

from monitor.messages import InputError, TrainerMonWarning

_HOMES = {
    "Anomaly": "diagnosis",
    "Incident": "records.incidents",
    "TrainerMon": "trainer_mon",
    "TrainingStopped": "recording.responder",
    **dict.fromkeys(("PrecisionDebugger", "module_dump", "module_dump_end", "seed_all"), "debugger"),
}

if TYPE_CHECKING:
    from monitor.debugger import PrecisionDebugger, module_dump, module_dump_end, seed_all
    from monitor.diagnosis import Anomaly
    from monitor.recording.responder import TrainingStopped
    from monitor.records.incidents import Incident
    from monitor.trainer_mon import TrainerMon
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})


__all__ = [
    "Anomaly",
    "Incident",
    "InputError",
    "PrecisionDebugger",
    "TrainerMon",
    "TrainerMonWarning",
    "TrainingStopped",
    "module_dump",
    "module_dump_end",
    "seed_all",
]
