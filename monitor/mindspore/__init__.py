"""Everything that touches MindSpore."""

from monitor.mindspore.attachment import Attachment
from monitor.mindspore.parts import Parts
from monitor.mindspore.process import describe_process, job_store, shared_launch_id, size_of

__all__ = ["Attachment", "Parts", "describe_process", "job_store", "shared_launch_id", "size_of"]
