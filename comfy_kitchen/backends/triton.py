"""Not implemented. The module exists because clients import it on any machine."""
