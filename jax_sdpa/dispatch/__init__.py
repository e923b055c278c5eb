"""Decides what runs each pass on one device: the registry, the choice from it, and its tuning."""
