"""Pages about a run, and the saved setup in other tools' words."""
