"""The service as Ray Serve deployments, and what a replica does before it joins."""
