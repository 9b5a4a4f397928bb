"""The listeners, and each transport as an adapter over the request path."""
