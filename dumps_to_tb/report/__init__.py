"""The verdict on a run or a dump: as text, as JSON, and as a page."""

from dumps_to_tb.report.content import Findings, diagnose
from dumps_to_tb.report.dump import diagnose_dump
from dumps_to_tb.report.page import write_page
from dumps_to_tb.report.plain import to_json, to_text

__all__ = ["Findings", "diagnose", "diagnose_dump", "to_json", "to_text", "write_page"]
