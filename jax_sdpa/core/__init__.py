"""What every back end shares: a validated call, its primitives and their rules."""
