"""One job that writes to a run: its saves, its place in the run's history, when it saves, and its signals."""
