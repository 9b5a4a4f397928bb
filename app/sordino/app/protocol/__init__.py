"""What a caller sends and is sent, whatever the transport."""
