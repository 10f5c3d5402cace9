"""The presets: settings files that `--config NAME` finds by name."""
