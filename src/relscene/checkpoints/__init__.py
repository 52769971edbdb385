"""The checkpoint format, its migrations and pretrained downloads."""
