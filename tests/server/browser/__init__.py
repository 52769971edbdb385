"""Tests in Chromium. They are a package so that they share one browser process."""
