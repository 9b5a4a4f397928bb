"""The request path, and the reports that a tenant can ask for."""
