"""Model loading, preprocessing, backends and postprocessing."""
