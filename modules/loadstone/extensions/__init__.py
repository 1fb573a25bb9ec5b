"""Private. Runs the enabled extensions in the web process. What they are written against is `loadstone.extension`."""
