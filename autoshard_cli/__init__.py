"""Plan how to shard a computation graph over many devices."""
