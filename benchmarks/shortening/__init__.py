"""Whether a shortened run answers as the whole script would, on generated scripts."""
