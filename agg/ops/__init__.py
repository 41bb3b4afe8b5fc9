"""A folder per operator, with its rules, default options and launch. Only launching needs torch."""
