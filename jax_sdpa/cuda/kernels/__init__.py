"""Plans each pass, and describes its launches."""
