"""Turns the names that users pass, such as patterns, folders and list files, into files."""
