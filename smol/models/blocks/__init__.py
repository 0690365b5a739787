"""The blocks that layers are made of, each of which adds its operations to a program."""
