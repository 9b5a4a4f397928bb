"""How much measured samples tell about the arm that they came from."""
