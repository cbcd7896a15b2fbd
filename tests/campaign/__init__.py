"""The fault campaign. Each part takes a count and a seed: the tests run a little of it, and bench/faults.py all."""
