"""Checks what an operator hands over: an export of the signed log, or a report. It is offline."""
