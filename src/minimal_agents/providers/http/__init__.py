"""The HTTP client of every wire format: endpoints, transport, failures and retries."""
