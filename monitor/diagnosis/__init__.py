"""Rules over step records, and the incidents that they find. NumPy only: the same live and offline."""

from monitor.diagnosis.engine import Diagnosis

__all__ = ["Diagnosis"]
