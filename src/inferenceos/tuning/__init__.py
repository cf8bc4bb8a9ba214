"""The search, its effort policy, and the commands that measure."""
