"""Runs a model on its device, and samples from it."""
