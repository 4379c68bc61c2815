"""The typed config, and how presets, files and overrides become one. Nothing here imports torch."""
