"""What the fits without each training row say about rows that were never trained on."""
