"""What every HTTP route needs."""
