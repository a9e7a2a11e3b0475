"""Who decides, and when."""
