"""Gene panels for an assay: the genes that best separate every pair of classes."""
