"""The commands for tenants, with their keys, adapters and usage."""
