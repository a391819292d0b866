"""Records training, inside the training process."""

from monitor.debugger import PrecisionDebugger, module_dump, module_dump_end, seed_all
from monitor.diagnosis import Anomaly
from monitor.messages import InputError, TrainerMonWarning
from monitor.recording.responder import TrainingStopped
from monitor.records.incidents import Incident
from monitor.trainer_mon import TrainerMon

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
