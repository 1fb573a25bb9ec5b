"""What is fastest differs from one machine to the next, so it is measured where it runs."""
