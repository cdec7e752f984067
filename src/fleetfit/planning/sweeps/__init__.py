"""The same question at several values of a setting."""
