"""Carry out a plan: move the units, read the target back, and publish it."""
