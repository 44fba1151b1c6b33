"""From a TOML file and flags to a validated config, or to a grid of them."""

from jaxmc.launch.config.tables import Config, DataConfig

__all__ = ["Config", "DataConfig"]
