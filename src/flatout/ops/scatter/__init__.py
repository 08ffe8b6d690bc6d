"""Adding rows to the places that indices name, in a fixed order."""
