"""Five large scenarios, YuniKorn's times on them, and a yardstick that carries those times to another machine."""
