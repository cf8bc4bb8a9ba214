"""The search for a faster setup, and the confirmation of its result."""
