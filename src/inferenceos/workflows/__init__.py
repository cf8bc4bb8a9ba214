"""One module or folder for each command. They combine the lower-level packages."""
