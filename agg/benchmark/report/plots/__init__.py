"""The plots. matplotlib is slow to import, so only these modules do."""
