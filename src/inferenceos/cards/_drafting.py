"""The speculative decoding flags that several cards share."""

TYPE = "--spec-type"
LENGTH = ("--spec-draft-n-max", "--draft-max", "--draft", "--draft-n")
CONFIDENCE = ("--draft-p-min", "--spec-draft-p-min")
