"""Private. Recipes that turn a catalog entry into a route, and the manager that applies them."""
