"""Settings, and the host profile that supplies them."""
