"""Records training, inside the training process."""

from monitor.messages import InputError, TrainerMonWarning
from monitor.records.incidents import Incident
from monitor.trainer_mon import TrainerMon

__all__ = ["Incident", "InputError", "TrainerMon", "TrainerMonWarning"]
