"""The service as Ray Serve deployments. Everything here imports Ray."""
