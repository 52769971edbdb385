"""Scene graphs, predictions, vocabularies and boxes."""
