"""Floating-point arithmetic with known errors, and ways around the compiler's faults."""
