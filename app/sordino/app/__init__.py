"""The server: config, ingress, transports and the command line."""
