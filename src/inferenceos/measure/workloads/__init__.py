"""The requests that setups are timed on: built-in ones, and those in the user's file."""
