"""Everything that touches torch."""

from monitor.pytorch.attachment import Attachment
from monitor.pytorch.parts import Parts
from monitor.pytorch.process import describe_process, job_store, shared_launch_id, size_of
from monitor.pytorch.whereabouts import locate

__all__ = ["Attachment", "Parts", "describe_process", "job_store", "locate", "shared_launch_id", "size_of"]
