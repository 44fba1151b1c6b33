"""Second-order information at a point."""
