"""OpenAI's routes, a module for each."""
