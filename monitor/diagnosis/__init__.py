"""Rules over step records, and the incidents that they find. NumPy only: the same live and offline."""

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.custom import RuleFunction, StepView
from monitor.diagnosis.engine import Diagnosis
from monitor.diagnosis.settings import RULE_NAMES, RuleSettings

__all__ = ["RULE_NAMES", "Anomaly", "Diagnosis", "RuleFunction", "RuleSettings", "StepView"]
