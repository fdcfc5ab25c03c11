"""Helpers that every package may use: files, locks, seeds, ranks, devices and the like."""
