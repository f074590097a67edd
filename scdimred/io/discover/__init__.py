"""Finding the samples in what the user named: files, folders, archives and sample sheets."""
