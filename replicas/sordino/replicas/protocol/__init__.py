"""The plain values that cross between the front and a replica."""
