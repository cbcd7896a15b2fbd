"""Live torch objects: capture, the kinds of sharding, staging and restore."""
