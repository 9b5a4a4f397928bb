"""Fits a chat to what its model's template can show, and checks that all of it is shown."""
