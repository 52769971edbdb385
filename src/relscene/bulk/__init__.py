"""Prediction over many images: input discovery, resumable output and Ray clusters."""
