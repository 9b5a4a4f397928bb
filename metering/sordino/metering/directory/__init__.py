"""The tenants, keys and grants that are made at run time."""
