"""Sets up the virtual environment, and the packages that install in the background."""
