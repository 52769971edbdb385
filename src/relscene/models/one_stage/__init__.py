"""RRM and SGTR: models that decode whole triplets from a fixed set of queries."""
