"""What a release lets programs rely on, as data that a later version can be held to."""
