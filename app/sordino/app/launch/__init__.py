"""Starts the service: on a private Ray and Redis, or on the operator's."""
