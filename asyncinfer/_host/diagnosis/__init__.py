"""Showing users where the time went."""
