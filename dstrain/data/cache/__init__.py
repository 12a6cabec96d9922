"""The token cache: each source is tokenised once, into memory-mapped files that ranks and jobs share."""
