"""SSAS: attention maps for the subject and the object of a referring relationship."""
