"""The search for a setting that fits, which `plan` prints and a refusal points to."""
