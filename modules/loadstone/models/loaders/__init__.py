"""Each loader turns a catalog entry and options into a load plan."""
