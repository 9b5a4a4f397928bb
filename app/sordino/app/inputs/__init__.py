"""From a request's text to what an engine takes: token ids, grammars and cache scopes."""
