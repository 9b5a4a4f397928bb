"""A pool's replicas as their caller sees them: routing, failover and scaling."""
