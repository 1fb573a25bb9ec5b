"""Who a request is from: the key, passwords, browser sessions, and the sign-in page."""
