"""Muon and its relatives, which step along the polar factor of a momentum."""
