"""From a finished run to estimates: audits, animals and groups."""
