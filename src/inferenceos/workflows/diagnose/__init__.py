"""The commands `diagnose`, `deep-diagnose` and `external`."""
