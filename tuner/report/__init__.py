"""Results as an HTML page, a CSV table or JSON. Only writing a page imports plotly."""

from tuner.report.files import check_report, write_report

__all__ = ["check_report", "write_report"]
