"""The stages for `SumHinge` and `MaxHinge`."""
