"""Query parsing, inflection and label matching."""
