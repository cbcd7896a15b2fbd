"""The parts of `integrations/transformers.py`. They need transformers, which that module checks for."""
