"""What a choice costs in time, bytes and memory."""
