"""Pretrained networks that map an image or a text to features."""
