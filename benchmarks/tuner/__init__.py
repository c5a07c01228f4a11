"""How long tuning takes, and how good its picks are."""
