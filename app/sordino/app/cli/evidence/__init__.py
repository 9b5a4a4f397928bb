"""The commands for the signed log, and the reports that are made from it."""
