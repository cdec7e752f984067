"""How long steps take, and how many decodes can be taken in one jump."""
