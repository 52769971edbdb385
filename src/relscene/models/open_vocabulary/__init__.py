"""The open-vocabulary architecture: objects, attributes and predicates are scored against text."""
