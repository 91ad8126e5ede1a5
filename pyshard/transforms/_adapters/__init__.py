"""Support for the transform steps of other libraries, none of which is imported here."""
