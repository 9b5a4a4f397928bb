"""Another engine in place of ours, reached over OpenAI's completions route."""
