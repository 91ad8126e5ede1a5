"""Reads tables. This package never imports torch, and imports pyarrow only when it is used."""
