"""What runs behind the gate: pools of replicas, and their engines."""

import os

# Read when torch loads. Threads that spin while they wait take the core from the one that they
# are waiting for, which made steps 25 times slower whenever the front was busy.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
