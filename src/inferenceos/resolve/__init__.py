"""Looks up the model, the engines, the context and the saved setup that the user means."""
