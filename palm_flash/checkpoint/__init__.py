"""Models to and from disk. Converters for other formats go from dict to dict."""
