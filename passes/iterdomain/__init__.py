"""Schedules, and passes on the iterdomain dialect."""
