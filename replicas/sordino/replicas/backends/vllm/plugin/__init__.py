"""All that runs inside vLLM. It is copied there, so it imports nothing else of Sordino's."""
