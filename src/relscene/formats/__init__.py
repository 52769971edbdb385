"""Files that hold graphs. No torch."""
