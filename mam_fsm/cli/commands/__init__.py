"""A module for each command, named after it. Its `command` only parses and prints."""
