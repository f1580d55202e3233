"""The stored JSON formats, and the rules for reading their older versions."""
