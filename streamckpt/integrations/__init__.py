"""For the frameworks that own the training loop. Those that only wrap a model need nothing from here."""
