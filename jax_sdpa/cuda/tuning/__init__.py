"""Times candidate plans, and remembers the fastest."""
