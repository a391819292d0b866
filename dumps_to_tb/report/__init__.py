"""The verdict on a run: as text, as JSON, and as a page."""

from dumps_to_tb.report.content import Report, diagnose
from dumps_to_tb.report.page import write_page
from dumps_to_tb.report.plain import to_json, to_text

__all__ = ["Report", "diagnose", "to_json", "to_text", "write_page"]
