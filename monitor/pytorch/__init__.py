"""Everything that touches torch."""

from monitor.pytorch.attachment import Attachment
from monitor.pytorch.parts import Parts
from monitor.pytorch.process import describe_process, shared_launch_id, size_of

__all__ = ["Attachment", "Parts", "describe_process", "shared_launch_id", "size_of"]
