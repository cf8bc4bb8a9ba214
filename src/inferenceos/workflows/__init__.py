"""One module or folder for each job that a user asks for. They join the packages below."""
