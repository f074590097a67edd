"""How each kind of result is stored in an AnnData and read back."""
