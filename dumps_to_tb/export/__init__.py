"""A run for others: whole, as Parquet; or a slice around one incident, without training data."""

from dumps_to_tb.export.dataset import export_parquet
from dumps_to_tb.export.incident_slice import export_slice

__all__ = ["export_parquet", "export_slice"]
