"""The flags that draft models and a model's own heads share."""

TYPE = "--spec-type"
LENGTH = ("--spec-draft-n-max", "--draft-max", "--draft", "--draft-n")
