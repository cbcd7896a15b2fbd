"""All that knows torch: capture, kinds of sharding, staging and restore."""
